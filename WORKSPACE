workspace(name = "kvfold")

load("//third_party:repositories.bzl", "kvfold_repositories")
load("//tools/python_packages:repository.bzl", "python_packages_repository")

kvfold_repositories()

# Only tests need it.
python_packages_repository(name = "python_packages")

register_toolchains("@toolchain//:all")
