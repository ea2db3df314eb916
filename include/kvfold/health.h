// What calls find out only while they run.
#ifndef KVFOLD_HEALTH_H_
#define KVFOLD_HEALTH_H_

#include <cstdint>

namespace kvfold {

// The layout of Context::health. Calls only add to it; the caller zeroes it.
struct Health {
  enum Fault : uint8_t {
    kBadSlot = 1,
    kBadPage = 2,
    kBadLength = 4,
    kBadQueryStarts = 8,
    kBadScale = 16,  // Or a bad key balance.
  };

  // Key and value vectors that their codec could not represent, and stored clipped.
  uint64_t saturated_vectors = 0;
  // Fault bits. Only the GPU sets them: the CPU refuses such a call.
  uint64_t faults = 0;
};

}  // namespace kvfold

#endif  // KVFOLD_HEALTH_H_
