#include "src/cli/sample/sample.h"

asm(R"(
  .pushsection .rodata
  .globl kvfold_sample_begin, kvfold_sample_end
  .hidden kvfold_sample_begin, kvfold_sample_end
kvfold_sample_begin:
  .incbin "src/cli/sample/sample.safetensors"
kvfold_sample_end:
  .popsection
)");

extern "C" const char kvfold_sample_begin[];
extern "C" const char kvfold_sample_end[];

namespace kvfold::cli {

std::string_view BuiltInSample() { return {kvfold_sample_begin, kvfold_sample_end}; }

}  // namespace kvfold::cli
