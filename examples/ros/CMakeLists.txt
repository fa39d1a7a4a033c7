cmake_minimum_required(VERSION 3.10)
project(poem_scene CXX)

find_package(poem_model REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(ROS REQUIRED IMPORTED_TARGET roscpp sensor_msgs visualization_msgs)

add_executable(poem_scene node.cpp)
target_compile_features(poem_scene PRIVATE cxx_std_17)
target_link_libraries(poem_scene PRIVATE poem_model::static PkgConfig::ROS)
