#include "kvfold/balance.h"

#include <optional>

#include "kvfold/kvfold.h"
#include "src/c_api/arguments.h"
#include "src/c_api/errors.h"
#include "src/core/status_macros.h"

namespace kvfold::c_api {
extern "C" {

kvfold_status kvfold_fit_key_balance(const kvfold_balance_args* args) {
  return Run([&] {
    KVFOLD_RETURN_IF_ERROR(CheckInputStruct("args", args));
    KVFOLD_ASSIGN_OR_RETURN(const Tensor keys, ToTensor("keys", &args->keys));
    KVFOLD_ASSIGN_OR_RETURN(const Tensor queries, ToTensor("queries", &args->queries));
    KVFOLD_ASSIGN_OR_RETURN(const Tensor offset, ToTensor("key_offset", &args->key_offset));
    KVFOLD_ASSIGN_OR_RETURN(const Tensor gain, ToTensor("key_gain", &args->key_gain));
    return FitKeyBalance(keys, queries, offset, gain);
  });
}

kvfold_status kvfold_logit_noise(const char* format, const kvfold_balance_args* args, float scale,
                                 float* noise) {
  return Run([&] {
    KVFOLD_RETURN_IF_ERROR(CheckNotNull("noise", noise));
    KVFOLD_ASSIGN_OR_RETURN(const Format parsed, ToFormat(format));
    KVFOLD_RETURN_IF_ERROR(CheckInputStruct("args", args));
    KVFOLD_ASSIGN_OR_RETURN(const Tensor keys, ToTensor("keys", &args->keys));
    KVFOLD_ASSIGN_OR_RETURN(const Tensor queries, ToTensor("queries", &args->queries));
    KVFOLD_ASSIGN_OR_RETURN(const auto balance, ToBalance(args->key_offset, args->key_gain));
    KVFOLD_ASSIGN_OR_RETURN(*noise, LogitNoise(parsed, keys, queries, balance, UnlessZero(scale)));
    return absl::OkStatus();
  });
}

}  // extern "C"
}  // namespace kvfold::c_api
