#ifndef SRC_CPU_DISPATCH_H_
#define SRC_CPU_DISPATCH_H_

// The version of a function, exported with HWY_EXPORT, that an Execution asks for.
#define KVFOLD_DISPATCH(function, execution) \
  ((execution).portable ? &HWY_STATIC_DISPATCH(function) : HWY_DYNAMIC_POINTER(function))

#endif  // SRC_CPU_DISPATCH_H_
