foreach(example remote_jsd:client train_head:client raw_call:proto local_jsd:kernels
    operators:operators)
  string(REPLACE ":" ";" example ${example})
  list(GET example 0 name)
  list(GET example 1 library)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE lossd::${library})
endforeach()
