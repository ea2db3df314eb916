#include "kvfold/tensor.h"
#include "tests/support/harness.h"

int main(int argc, char** argv) {
  return kvfold::test::RunTests(kvfold::Device::Cuda(), argc, argv);
}
