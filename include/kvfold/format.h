// How a cache turns keys and values into bytes.
#ifndef KVFOLD_FORMAT_H_
#define KVFOLD_FORMAT_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace kvfold {

// Turns one head's vector into bytes. A codec's bytes never change under its name.
class Codec {
 public:
  static absl::StatusOr<Codec> Parse(std::string_view name);
  static std::vector<Codec> All();

  std::string_view name() const;
  bool encodes_keys() const;
  bool encodes_values() const;
  // Whether CacheView::WithScales applies to it.
  bool takes_scale() const;
  // The size of one vector, for a head_dim within kvfold/limits.h.
  int Bytes(int head_dim) const;
  // Its position in All(). Unlike the name, this may change between releases.
  int index() const { return index_; }

  bool operator==(const Codec&) const = default;

 private:
  explicit Codec(int index) : index_(index) {}

  int index_;
};

// A key codec and a value codec. There is no default or `auto` format: a Format always says what
// the bytes are.
class Format {
 public:
  // Takes a preset ("turboquant_k8v4"), a pair ("f16/turbo3") or one codec for both sides.
  static absl::StatusOr<Format> Parse(std::string_view name);
  static absl::StatusOr<Format> Of(Codec key, Codec value);
  static std::vector<Format> Presets();
  // Every key codec with every value codec.
  static std::vector<Format> All();

  Codec key() const { return key_; }
  Codec value() const { return value_; }
  // The shortest name that parses to this format, preferring a preset.
  std::string Name() const;
  // Always "key/value".
  std::string PairName() const;
  // Key bytes and value bytes of one token and head, rounded up to an even size.
  int SlotBytes(int head_dim) const;

  bool operator==(const Format&) const = default;

 private:
  Format(Codec key, Codec value) : key_(key), value_(value) {}

  Codec key_;
  Codec value_;
};

}  // namespace kvfold

#endif  // KVFOLD_FORMAT_H_
