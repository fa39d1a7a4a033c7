// Subscribes to `points`, and publishes `labelled` (PointCloud2) and `boxes` (MarkerArray). This file is the ROS 1 part.
#include <cmath>

#include <ros/ros.h>
#include <sensor_msgs/PointCloud2.h>
#include <visualization_msgs/MarkerArray.h>

#include "sweep_labeller.hpp"

using visualization_msgs::Marker;

// A marker's namespace is its class's name, its id the points' `object`, and its text the confidence.
static visualization_msgs::MarkerArray markers_of(const std::vector<poem_model_object> &objects,
                                                  const std_msgs::Header &header) {
    visualization_msgs::MarkerArray array;
    Marker box;
    box.header = header, box.action = Marker::DELETEALL, box.pose.orientation.w = 1;
    array.markers.push_back(box);
    box.action = Marker::ADD, box.type = Marker::CUBE;
    box.color.r = 0.15, box.color.g = 0.4, box.color.b = 0.9, box.color.a = 0.5;
    for (const poem_model_object &object : objects) {
        box.ns = poem_model_label(object.label), box.text = std::to_string(object.confidence);
        box.id = int32_t(&object - objects.data());
        auto &place = box.pose.position;
        place.x = object.centre[0], place.y = object.centre[1], place.z = object.centre[2];
        box.pose.orientation.z = std::sin(object.heading / 2), box.pose.orientation.w = std::cos(object.heading / 2);
        box.scale.x = object.size[0], box.scale.y = object.size[1], box.scale.z = object.size[2];
        array.markers.push_back(box);
    }
    return array;
}

int main(int argc, char **argv) try {
    ros::init(argc, argv, "poem_scene");
    ros::NodeHandle node, settings("~");
    SweepLabeller labeller(settings.param("max_points", 1 << 18), settings.param("threads", 1));
    ros::Publisher labelled = node.advertise<sensor_msgs::PointCloud2>("labelled", 1);
    ros::Publisher boxes = node.advertise<visualization_msgs::MarkerArray>("boxes", 1);
    sensor_msgs::PointCloud2 out;
    auto on_sweep = [&](const sensor_msgs::PointCloud2::ConstPtr &sweep) {
        try {
            boxes.publish(markers_of(labeller.label(*sweep, out), sweep->header));
            labelled.publish(out);
        } catch (const std::runtime_error &error) {
            ROS_WARN_THROTTLE(5, "a sweep was passed over: %s", error.what());
        }
    };
    // With a queue of one, a board that falls behind skips sweeps and its answers stay fresh.
    ros::Subscriber points = node.subscribe<sensor_msgs::PointCloud2>("points", 1, on_sweep);
    ros::spin();
} catch (const std::runtime_error &error) {
    ROS_FATAL("%s", error.what());
    return 1;
}
