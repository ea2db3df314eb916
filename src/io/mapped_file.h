// A file's bytes, read from disk only where they are used.
#ifndef SRC_IO_MAPPED_FILE_H_
#define SRC_IO_MAPPED_FILE_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace kvfold::io {

struct MappedFile {
  std::string_view bytes;
  std::shared_ptr<void> mapping;  // Keeps the bytes alive.
};

absl::StatusOr<MappedFile> MapFile(const std::string& path);

}  // namespace kvfold::io

#endif  // SRC_IO_MAPPED_FILE_H_
