"""`python -m kvfold.quality MODEL` measures what each cache format costs a model.

beagle.txt is chapters I and II of Charles Darwin's The Voyage of the Beagle, which is in the public
domain, from Project Gutenberg's eBook 944 with each paragraph on one line.
"""
