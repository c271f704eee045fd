find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)

file(GLOB protos CONFIGURE_DEPENDS lossd/v1/*.proto)
set(generated ${lossd_include}/lossd/v1/service.grpc.pb.cc)
foreach(proto ${protos})
  cmake_path(GET proto STEM stem)
  list(APPEND generated ${lossd_include}/lossd/v1/${stem}.pb.cc)
endforeach()

list(TRANSFORM generated REPLACE "cc$" "h" OUTPUT_VARIABLE headers)

add_custom_command(
  OUTPUT ${generated} ${headers}
  COMMAND protobuf::protoc -I${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${lossd_include}
    --grpc_out=${lossd_include} --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
    ${protos}
  DEPENDS ${protos})

lossd_library(proto ${generated})
target_compile_options(lossd_proto PRIVATE -O1 -w)
target_link_libraries(lossd_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)
