cmake_minimum_required(VERSION 3.18)
project(interlock_example CXX)

find_package(onnxruntime REQUIRED)
find_package(nlohmann_json 3 REQUIRED)
# Some builds keep the headers deeper than their CMake package says.
find_path(ORT_HEADERS onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)

add_executable(controller controller.cpp)
target_include_directories(controller SYSTEM PRIVATE ${ORT_HEADERS})
target_compile_features(controller PRIVATE cxx_std_17)
# Never add -ffast-math: every test here relies on comparisons with NaN being false.
target_compile_options(controller PRIVATE -Wall -Wextra)
# conda-forge's build needs the newer libstdc++ that lies beside it.
target_link_directories(controller PRIVATE $<TARGET_FILE_DIR:onnxruntime::onnxruntime>)
target_link_libraries(controller PRIVATE onnxruntime::onnxruntime nlohmann_json::nlohmann_json)
