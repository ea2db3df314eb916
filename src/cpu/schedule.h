// Divides an attend call into tasks of about equal cost.
#ifndef SRC_CPU_SCHEDULE_H_
#define SRC_CPU_SCHEDULE_H_

#include <cstdint>

#include "src/core/calls.h"
#include "src/cpu/workspace.h"

namespace kvfold::cpu {

// A row is one query of one head. For a sequence and a KV head, row r is query r / GroupSize() of
// the group's head r % GroupSize(). A task is a block of such rows over a part of their keys.
struct Task {
  int sequence;
  int kv_head;
  int first_row;
  int rows;
  KeyRange keys;
  int part;
  int parts;
  int first_partial;  // With several parts, part p leaves its result at first_partial + p.
};

struct RowPlace {
  int token;  // In the tensors of queries and outputs.
  int head;
  int position;  // In the sequence.
};

RowPlace PlaceOfRow(const AttendCall& call, const Task& task, int row);

// It depends on the lengths and the thread limit, and not on timing, so results repeat exactly.
class Schedule {
 public:
  // Writes its tables to the workspace.
  Schedule(const AttendCall& call, const Workspace& workspace);

  int64_t tasks() const { return starts_[call_.batch].task; }
  int workers() const { return workers_; }
  Task TaskAt(int64_t index) const;

 private:
  const AttendCall& call_;
  SequenceStart* starts_;
  int workers_;
};

}  // namespace kvfold::cpu

#endif  // SRC_CPU_SCHEDULE_H_
