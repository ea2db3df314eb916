#include "kvfold/buffer.h"

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "kvfold/kvfold.h"
#include "src/api/tensor_checks.h"
#include "src/c_api/arguments.h"
#include "src/c_api/errors.h"
#include "src/core/status_macros.h"

struct kvfold_buffer {
  kvfold::Buffer memory;
};

namespace kvfold::c_api {
extern "C" {

kvfold_status kvfold_device_name(kvfold_device device, char* name, size_t capacity) {
  return Run([&] {
    KVFOLD_RETURN_IF_ERROR(CheckNotNull("name", name));
    if (capacity == 0) return BadArgument("capacity", "is 0, which holds no text");
    KVFOLD_ASSIGN_OR_RETURN(const Device where, ToDevice("device", device));
    KVFOLD_ASSIGN_OR_RETURN(const std::string found, DeviceName(where));
    CopyText(found, {name, capacity});
    return absl::OkStatus();
  });
}

kvfold_status kvfold_buffer_allocate(kvfold_device device, int64_t bytes, kvfold_buffer** buffer) {
  return Run([&] {
    KVFOLD_RETURN_IF_ERROR(CheckNotNull("buffer", static_cast<void*>(buffer)));
    *buffer = nullptr;
    KVFOLD_ASSIGN_OR_RETURN(const Device where, ToDevice("device", device));
    KVFOLD_ASSIGN_OR_RETURN(Buffer memory, Buffer::Allocate(where, bytes));
    *buffer = new kvfold_buffer{std::move(memory)};
    return absl::OkStatus();
  });
}

void kvfold_buffer_free(kvfold_buffer* buffer) { delete buffer; }

void* kvfold_buffer_data(const kvfold_buffer* buffer) {
  return buffer == nullptr ? nullptr : buffer->memory.data();
}

kvfold_status kvfold_buffer_write(kvfold_buffer* buffer, int64_t offset, const void* source,
                                  size_t bytes) {
  return Run([&] {
    KVFOLD_RETURN_IF_ERROR(CheckNotNull("buffer", buffer));
    if (bytes > 0) KVFOLD_RETURN_IF_ERROR(CheckNotNull("source", source));
    return buffer->memory.CopyFromHost({static_cast<const std::byte*>(source), bytes}, offset);
  });
}

kvfold_status kvfold_buffer_read(const kvfold_buffer* buffer, int64_t offset, void* destination,
                                 size_t bytes) {
  return Run([&] {
    KVFOLD_RETURN_IF_ERROR(CheckNotNull("buffer", buffer));
    if (bytes > 0) KVFOLD_RETURN_IF_ERROR(CheckNotNull("destination", destination));
    return buffer->memory.CopyToHost({static_cast<std::byte*>(destination), bytes}, offset);
  });
}

}  // extern "C"
}  // namespace kvfold::c_api
