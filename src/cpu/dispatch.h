#ifndef SRC_CPU_DISPATCH_H_
#define SRC_CPU_DISPATCH_H_

#include <array>

// The version of a function, exported with HWY_EXPORT, that an Execution asks for.
#define KVFOLD_DISPATCH(function, execution) \
  (std::array{HWY_DYNAMIC_POINTER(function), &HWY_STATIC_DISPATCH(function)}[(execution).portable])

#endif  // SRC_CPU_DISPATCH_H_
