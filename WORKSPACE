workspace(name = "kvfold")

load("//third_party:repositories.bzl", "kvfold_repositories")

kvfold_repositories()

register_toolchains("@toolchain//:all")
