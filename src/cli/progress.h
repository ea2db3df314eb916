// Says on stderr, every few seconds, what a long run is doing.
#ifndef SRC_CLI_PROGRESS_H_
#define SRC_CLI_PROGRESS_H_

#include <cstddef>
#include <mutex>
#include <stop_token>
#include <string>
#include <string_view>
#include <thread>

namespace kvfold::cli {

class Progress {
 public:
  explicit Progress(size_t steps);

  void Begin(std::string_view step);

 private:
  void TellUntilStopped(const std::stop_token& stop);

  size_t steps_;
  size_t begun_ = 0;
  std::mutex mutex_;
  std::string step_;
  std::jthread teller_;  // Last, so that it stops before the rest goes.
};

}  // namespace kvfold::cli

#endif  // SRC_CLI_PROGRESS_H_
