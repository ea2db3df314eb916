cmake_minimum_required(VERSION 4.4)
project(kvfold_examples C CXX)

set(CMAKE_C_STANDARD 23)
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(kvfold 0.1 REQUIRED)

add_executable(decode_step decode_step.c)
target_link_libraries(decode_step PRIVATE kvfold::kvfold)

add_executable(round_trip round_trip.cc)
target_link_libraries(round_trip PRIVATE kvfold::kvfold)
