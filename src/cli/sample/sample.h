#ifndef SRC_CLI_SAMPLE_SAMPLE_H_
#define SRC_CLI_SAMPLE_SAMPLE_H_

#include <string_view>

namespace kvfold::cli {

// The bytes of sample.safetensors. README.md has its origin and credit.
std::string_view BuiltInSample();

}  // namespace kvfold::cli

#endif  // SRC_CLI_SAMPLE_SAMPLE_H_
