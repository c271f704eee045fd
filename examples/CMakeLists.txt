add_executable(train_head train_head.cc)
target_link_libraries(train_head PRIVATE lossd::client absl::status_macros)

add_executable(raw_call raw_call.cc)
target_link_libraries(raw_call PRIVATE lossd::proto)

add_executable(operators operators.cc)
target_link_libraries(operators PRIVATE lossd::operators absl::status_macros)
