#include "src/cli/progress.h"

#include <chrono>
#include <condition_variable>

#include "absl/strings/str_cat.h"
#include "src/cli/report.h"

namespace kvfold::cli {

Progress::Progress(size_t steps)
    : steps_(steps), teller_([this](const std::stop_token& stop) { TellUntilStopped(stop); }) {}

void Progress::Begin(std::string_view step) {
  const std::scoped_lock lock(mutex_);
  step_ = step;
  ++begun_;
}

void Progress::TellUntilStopped(const std::stop_token& stop) {
  constexpr std::chrono::seconds kInterval(5);
  std::condition_variable_any sleeper;
  std::unique_lock lock(mutex_);
  for (std::chrono::seconds elapsed = kInterval;
       !sleeper.wait_for(lock, stop, kInterval, [&] { return stop.stop_requested(); });
       elapsed += kInterval) {
    Tell(absl::StrCat(elapsed.count(), " s, step ", begun_, " of ", steps_, ": ", step_));
  }
}

}  // namespace kvfold::cli
