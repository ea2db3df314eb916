#ifndef SRC_CPU_ATTEND_JOB_H_
#define SRC_CPU_ATTEND_JOB_H_

#include "src/core/calls.h"
#include "src/cpu/chunk_format.h"
#include "src/cpu/workspace.h"

namespace kvfold::cpu {

// What all the tasks of an attend call share.
struct AttendJob {
  const AttendCall& call;
  const Workspace& workspace;
  ChunkFormat keys;
  ChunkFormat values;
  ChunkFormat tail;
};

}  // namespace kvfold::cpu

#endif  // SRC_CPU_ATTEND_JOB_H_
