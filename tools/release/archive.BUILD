cc_library(
    name = "libkvfold",
    srcs = ["lib/libkvfold.so.0"],
    hdrs = ["include/kvfold/kvfold.h"],
    includes = ["include"],
    visibility = ["//visibility:public"],
)
