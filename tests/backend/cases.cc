#include "tests/backend/cases.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "kvfold/format.h"

namespace kvfold::test {
namespace {

std::vector<std::string> Names(const std::vector<Format>& formats) {
  std::vector<std::string> names(formats.size());
  std::ranges::transform(formats, names.begin(), &Format::Name);
  return names;
}

int QueriesOf(Step step, int sequence) {
  if (step == Step::kDecode) return 1;
  if (step == Step::kDraft) return Cycle(std::array{4, 2, kMostDecodeQueries, 1, 3}, sequence);
  if (step == Step::kTailDecode) return Cycle(std::array{1, 4, 2}, sequence);
  return Cycle(std::array{37, 70, 1, kMostDecodeQueries + 1, 3}, sequence);
}

}  // namespace

std::vector<std::string> AllFormats() { return Names(Format::All()); }

std::vector<std::string> PopularFormats() {
  std::vector<std::string> names = Names(Format::Presets());
  names.insert(names.end(), {"bf16", "f16/turbo3", "turbo3", "turbo4"});
  return names;
}

std::vector<std::string> CoveringFormats() {
  std::vector<std::string> names = PopularFormats();
  const auto has = [&](Codec (Format::*side)() const, Codec codec) {
    return std::ranges::any_of(
        names, [&](const std::string& name) { return (*Format::Parse(name).*side)() == codec; });
  };
  for (const Codec codec : Codec::All()) {
    if ((codec.encodes_keys() && !has(&Format::key, codec)) ||
        (codec.encodes_values() && !has(&Format::value, codec))) {
      const Codec key = codec.encodes_keys() ? codec : Codec::Parse("fp8_e4m3").value();
      const Codec value = codec.encodes_values() ? codec : Codec::Parse("minmax4").value();
      names.push_back(Format::Of(key, value).value().Name());
    }
  }
  return names;
}

std::vector<std::string> FormatsWithScales() {
  return {"fp8", "fp8_e5m2", "turboquant_k8v4", "fp8_e4b15/fp8_e5m2", "turbo3/fp8_e4m3"};
}

AttendCase MakeCase(Step step, const CacheSpec& cache, const std::vector<int>& lengths) {
  AttendCase c = {.cache = cache};
  if (step == Step::kTailDecode) c.tail = Tail::kOwnStarts;
  if (step == Step::kTailPrefill) c.tail = Tail::kNewTokens;
  for (int i = 0; i < std::ssize(lengths); ++i) {
    c.sequences.push_back(
        {.length = lengths[i],
         .queries = std::min(QueriesOf(step, i), std::max(lengths[i], 1)),
         .tail = c.tail == Tail::kOwnStarts ? Cycle(std::array{19, 2, 0, 40}, i) : 0});
  }
  return c;
}

}  // namespace kvfold::test
