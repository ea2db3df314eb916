if(NOT TARGET kvfold::kvfold)
  get_filename_component(_kvfold_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(kvfold::kvfold SHARED IMPORTED)
  set_target_properties(kvfold::kvfold PROPERTIES
    IMPORTED_LOCATION "${_kvfold_prefix}/lib/libkvfold.so.0"
    IMPORTED_SONAME libkvfold.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${_kvfold_prefix}/include")
  unset(_kvfold_prefix)
endif()
