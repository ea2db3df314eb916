#include <array>
#include <string>

#include "hwy/timer.h"
#include "src/cpu/backend.h"

namespace kvfold::cpu {

std::string ProcessorName() {
  std::array<char, 100> buffer = {};
  if (!hwy::platform::GetCpuString(buffer.data())) return "CPU";
  std::string name = buffer.data();
  name.erase(name.find_last_not_of(' ') + 1);
  return name.erase(0, name.find_first_not_of(' '));
}

}  // namespace kvfold::cpu
