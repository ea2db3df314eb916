#include "src/io/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "src/core/messages.h"

namespace kvfold::io {

absl::StatusOr<MappedFile> MapFile(const std::string& path) {
  // O_NONBLOCK keeps a named pipe from waiting for its writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, "cannot open it");
  const absl::Cleanup closer = [descriptor] { close(descriptor); };

  struct stat file = {};
  if (fstat(descriptor, &file) != 0) return absl::ErrnoToStatus(errno, "cannot read it");
  if (S_ISDIR(file.st_mode)) return Invalid("is a directory, not a file");
  if (!S_ISREG(file.st_mode)) return Invalid("is a pipe or device, not a file");
  const auto size = static_cast<size_t>(file.st_size);
  if (size == 0) return MappedFile{};

  void* const data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map it");
  return MappedFile{{static_cast<const char*>(data), size},
                    {data, [size](void* mapping) { munmap(mapping, size); }}};
}

}  // namespace kvfold::io
