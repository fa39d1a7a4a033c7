// A PointCloud2 in; the same points with their classes, and boxes, out. Nothing here depends on ROS: the message is a
// template's argument, and ROS 1 and ROS 2 give its members the same names.
#pragma once

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "poem_model.h"

static_assert(POEM_MODEL_SCENE, "the node needs a scene model, such as poemnet-driving");

class SweepLabeller {
  public:
    SweepLabeller(int32_t max_points, int32_t threads) : labels_(std::max(max_points, 0)) {
        require(poem_model_open(&context_, max_points, threads, nullptr, 0));
    }
    ~SweepLabeller() { poem_model_close(context_); }
    SweepLabeller(const SweepLabeller &) = delete;
    SweepLabeller &operator=(const SweepLabeller &) = delete;

    // `out` gets every field of `sweep`, and two more: `label`, the class code or 0 for a missing return, and `object`,
    // the position among the returned boxes or -1. A message that cannot be read throws, with the reason.
    template <typename Cloud> std::vector<poem_model_object> label(const Cloud &sweep, Cloud &out) {
        const size_t count = size_t(sweep.width) * sweep.height, step = sweep.point_step;
        if (sweep.is_bigendian) throw std::runtime_error("the sweep is big-endian");
        if (count > labels_.size()) throw std::runtime_error(std::to_string(count) + " points are over max_points");
        if (sweep.row_step < sweep.width * step || sweep.data.size() < size_t(sweep.row_step) * sweep.height)
            throw std::runtime_error("the sweep has fewer bytes than its size claims");
        const std::vector<poem_model_field> fields = fields_of(sweep);
        widen(sweep, out);

        poem_model_cloud cloud = {};
        cloud.points = out.data.data(), cloud.count = int32_t(count), cloud.stride = out.point_step;
        cloud.fields = fields.data(), cloud.raw_channels = 1, cloud.find_objects = POEM_MODEL_OBJECTS;
        require(poem_model_predict(context_, &cloud, 0, labels_.data(), nullptr));

        static const int32_t codes[] = POEM_MODEL_CODES;
        const poem_model_result *result = poem_model_last_result(context_);
        for (size_t point = 0; point < count; point++) {
            const int32_t added[] = {labels_[point] < 0 ? 0 : codes[labels_[point]],
                                     POEM_MODEL_OBJECTS ? result->members[point] : -1};
            std::memcpy(&out.data[(point + 1) * out.point_step - sizeof added], added, sizeof added);
        }
        return {result->objects, result->objects + result->object_count};
    }

  private:
    static void require(int status) {
        if (status != POEM_MODEL_OK) throw std::runtime_error(poem_model_error(status));
    }

    template <typename Cloud> static std::vector<poem_model_field> fields_of(const Cloud &sweep) {
        static const char *const names[] = POEM_MODEL_FIELDS;
        static const size_t sizes[] = {0, 1, 1, 2, 2, 4, 4, 4, 8};
        std::vector<poem_model_field> fields;
        for (const std::string name : names) {
            poem_model_field found = {0, POEM_MODEL_ABSENT};
            const size_t color = name.size() == 1 ? std::string("bgr").find(name) : std::string::npos;
            for (const auto &field : sweep.fields) {
                if (field.name == name) found = {field.offset, field.datatype};
                if (color != std::string::npos && (field.name == "rgb" || field.name == "rgba"))
                    found = {field.offset + color, POEM_MODEL_UINT8};
            }
            const bool absent = found.type == POEM_MODEL_ABSENT;
            if (absent && !(POEM_MODEL_MAY_BE_ABSENT >> fields.size() & 1))
                throw std::runtime_error("the sweep has no field " + name);
            if (!absent && (found.type > POEM_MODEL_FLOAT64 || found.offset + sizes[found.type] > sweep.point_step))
                throw std::runtime_error("the field " + name + " does not fit in a point");
            fields.push_back(found);
        }
        return fields;
    }

    // A copy with room for the new fields at the end of each point, and no gaps between rows.
    template <typename Cloud> static void widen(const Cloud &sweep, Cloud &out) {
        const uint32_t own = (sweep.point_step + 3) / 4 * 4;
        out.header = sweep.header, out.width = sweep.width, out.height = sweep.height, out.is_dense = sweep.is_dense;
        out.point_step = own + 8, out.row_step = out.point_step * out.width;
        out.fields.clear();
        for (const auto &field : sweep.fields)
            if (field.name != "label" && field.name != "object") out.fields.push_back(field);
        auto added = sweep.fields.front();
        added.name = "label", added.offset = own, added.datatype = POEM_MODEL_UINT32, added.count = 1;
        out.fields.push_back(added);
        added.name = "object", added.offset = own + 4, added.datatype = POEM_MODEL_INT32;
        out.fields.push_back(added);
        out.data.assign(size_t(out.row_step) * out.height, 0);
        for (size_t row = 0; row < sweep.height; row++)
            for (size_t column = 0; column < sweep.width; column++)
                std::memcpy(&out.data[row * out.row_step + column * out.point_step],
                            &sweep.data[row * sweep.row_step + column * sweep.point_step], sweep.point_step);
    }

    poem_model_context *context_ = nullptr;
    std::vector<int32_t> labels_;
};
