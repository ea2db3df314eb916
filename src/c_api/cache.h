#ifndef SRC_C_API_CACHE_H_
#define SRC_C_API_CACHE_H_

#include "kvfold/cache_view.h"
#include "kvfold/kvfold.h"

struct kvfold_cache {
  kvfold::CacheView view;
};

#endif  // SRC_C_API_CACHE_H_
