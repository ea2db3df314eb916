// A cache on the device under test, whose host copy the reference codec can write and read.
#ifndef TESTS_SUPPORT_TEST_CACHE_H_
#define TESTS_SUPPORT_TEST_CACHE_H_

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvfold/cache_view.h"
#include "kvfold/format.h"
#include "src/format/layout.h"
#include "src/reference/balance.h"
#include "tests/support/array.h"

namespace kvfold::test {

enum class Arrangement {
  kHeadMajor,
  kTokenMajor,
  kHeadsOutermost,
  kPadded,             // Head-major, with even gaps after slots, heads and pages.
  kOddBase,            // Head-major, from an odd address.
  kSeparate,           // Keys and values apart and token-major, as in ggml.
  kSeparateHeadMajor,  // Keys and values apart.
  kSeparateOdd,        // Odd addresses and gaps, and another order for keys than for values.
};

std::vector<Arrangement> AllArrangements();

enum class Part { kKey, kValue };
inline constexpr std::array kParts = {Part::kKey, Part::kValue};

inline const char* NameOf(Part part) { return part == Part::kKey ? "key" : "value"; }

Layout LayoutOf(Codec codec, int head_dim);

struct CacheSpec {
  std::string format = "turboquant_k8v4";
  int head_dim = 128;
  int kv_heads = 2;
  int page_size = 16;
  Arrangement arrangement = Arrangement::kHeadMajor;
  // None, one, or one per head. A side that takes no scale goes without.
  std::vector<float> key_scales = {};
  std::vector<float> value_scales = {};
  // Gives the cache a key balance, with offsets of this norm and gains from 1/3 to 3.
  std::optional<float> key_offset = {};
};

std::string Describe(const CacheSpec& spec);

// Every byte starts as poison.
class TestCache {
 public:
  TestCache(const CacheSpec& spec, int pages);

  CacheView view() const;
  Format format() const { return format_; }
  const Layout& layout(Part part) const { return side(part).layout; }
  float Scale(Part part, int head) const;
  // As many as the spec gave, in both copies.
  void SetScales(Part part, const std::vector<float>& scales);
  // Only if the spec has a key_offset.
  Array& balance_offsets() { return balance_.value().offsets; }
  Array& balance_gains() { return balance_.value().gains; }
  // Adds the balance's offset, if there is one.
  void AddKeyOffset(int head, std::span<float> key) const;
  // What the codec is given for this vector.
  std::vector<float> Balanced(Part part, int head, std::span<const float> vector) const;

  // These use the host's copy alone.
  std::span<uint8_t> Vector(Part part, int64_t slot, int head);
  void Encode(Part part, int64_t slot, int head, std::span<const float> vector);
  void Decode(Part part, int64_t slot, int head, std::span<double> vector);
  bool IsAllPoison();
  // One array of slots, or keys and then values.
  std::span<Array> arrays() { return arrays_; }

  void Upload();
  void Download();

 private:
  struct Side {
    Layout layout = {};
    std::optional<Array> scales;
  };

  struct Balance {
    Array offsets;
    Array gains;
  };

  Balance DrawBalance() const;
  reference::Balance BalanceOf(int head) const;
  const Side& side(Part part) const { return sides_[static_cast<int>(part)]; }

  CacheSpec spec_;
  Format format_;
  std::array<Side, 2> sides_;
  std::optional<Balance> balance_;
  std::vector<Array> arrays_;
};

}  // namespace kvfold::test

#endif  // TESTS_SUPPORT_TEST_CACHE_H_
