// What the library says about itself: its version, limits and formats.
#include <cstddef>
#include <cstdint>

#include "kvfold/format.h"
#include "kvfold/kvfold.h"
#include "kvfold/limits.h"
#include "src/api/tensor_checks.h"
#include "src/c_api/arguments.h"
#include "src/c_api/errors.h"
#include "src/core/status_macros.h"
#include "src/format/codec_table.h"

namespace kvfold::c_api {
namespace {

static_assert(KVFOLD_MIN_HEAD_DIM == kMinHeadDim && KVFOLD_MAX_HEAD_DIM == kMaxHeadDim);
static_assert(KVFOLD_MAX_HEADS == kMaxHeads && KVFOLD_MAX_BATCH == kMaxBatch);
static_assert(KVFOLD_MAX_TOKENS_PER_CALL == kMaxTokensPerCall);
static_assert(KVFOLD_MAX_SEQUENCE_LENGTH == kMaxSequenceLength && KVFOLD_MAX_PAGES == kMaxPages);
static_assert(KVFOLD_MAX_WORKSPACE_BYTES == kMaxWorkspaceBytes);

// The tables' names are string literals, and so are terminated.
const char* NameAt(const auto& table, size_t index) {
  return index < table.size() ? table[index].name.data() : nullptr;
}

absl::Status DescribeCodec(const char* name, int head_dim, kvfold_codec_info* info) {
  KVFOLD_RETURN_IF_ERROR(ClearOutputStruct("info", info));
  KVFOLD_RETURN_IF_ERROR(CheckNotNull("codec", name));
  KVFOLD_RETURN_IF_ERROR(CheckHeadDim(head_dim));
  KVFOLD_ASSIGN_OR_RETURN(const Codec codec, Codec::Parse(name));
  info->bytes = codec.Bytes(head_dim);
  info->encodes_keys = codec.encodes_keys();
  info->encodes_values = codec.encodes_values();
  info->takes_scale = codec.takes_scale();
  return absl::OkStatus();
}

absl::Status DescribeFormat(const char* name, int head_dim, kvfold_format_info* info) {
  KVFOLD_RETURN_IF_ERROR(ClearOutputStruct("info", info));
  KVFOLD_RETURN_IF_ERROR(CheckHeadDim(head_dim));
  KVFOLD_ASSIGN_OR_RETURN(const Format format, ToFormat(name));
  CopyText(format.Name(), info->name);
  info->key_codec = kvfold_codec_name(format.key().index());
  info->value_codec = kvfold_codec_name(format.value().index());
  info->key_bytes = format.key().Bytes(head_dim);
  info->value_bytes = format.value().Bytes(head_dim);
  info->slot_bytes = format.SlotBytes(head_dim);
  return absl::OkStatus();
}

}  // namespace

extern "C" {

const char* kvfold_version() { return KVFOLD_VERSION; }
const char* kvfold_preset_name(size_t index) { return NameAt(kPresetTable, index); }
const char* kvfold_codec_name(size_t index) { return NameAt(kCodecTable, index); }

kvfold_status kvfold_describe_codec(const char* codec, int32_t head_dim, kvfold_codec_info* info) {
  return Run([&] { return DescribeCodec(codec, head_dim, info); });
}

kvfold_status kvfold_describe_format(const char* format, int32_t head_dim,
                                     kvfold_format_info* info) {
  return Run([&] { return DescribeFormat(format, head_dim, info); });
}

}  // extern "C"
}  // namespace kvfold::c_api
