{ global: __tvm_ffi_*; local: *; };
