import torch

import kvfold

# Tests run side by side, where threads that wait for each other cost more than they gain.
torch.set_num_threads(1)
kvfold.set_threads(1)
