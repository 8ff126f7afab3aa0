#include "key_module.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <tuple>

#include "arrays.h"
#include "key_map.h"
#include "parallel.h"
#include "start_values.h"

namespace splitstep {
namespace {

using Bytes = nb::ndarray<nb::numpy, uint8_t>;

constexpr int64_t kElementsLikeDraw = 4;  // A draw takes as long as moving this many elements.

template <class T>
T* Vector(const Matrix& array, Dtype dtype, int64_t size) {
  Require(array.dtype == dtype && array.item_bytes == sizeof(T), "An array has the wrong dtype.");
  Require(array.width == 1 && array.rows == size && size <= INT32_MAX, "An array has the wrong shape.");
  return array.As<T>();
}

size_t Find(const KeyMap& map, nb::handle keys, nb::handle slots, nb::handle missing) {
  Arrays arrays;
  const Matrix given = arrays.Input(keys);
  const auto* in = Vector<int64_t>(given, Dtype::kInt64, given.rows);
  auto* found = Vector<int32_t>(arrays.Output(slots), Dtype::kInt32, given.rows);
  auto* positions = Vector<int32_t>(arrays.Output(missing), Dtype::kInt32, given.rows);
  size_t count = 0;
  WithoutGil([&] { count = map.Find(in, given.rows, found, positions); });
  return count;
}

size_t Touch(KeyMap& map, nb::handle keys, nb::handle counts, int32_t step, nb::handle slots,
             nb::handle admitted) {
  Arrays arrays;
  const Matrix given = arrays.Input(keys);
  const auto* in = Vector<int64_t>(given, Dtype::kInt64, given.rows);
  const auto* occurrences = Vector<uint32_t>(arrays.Input(counts), Dtype::kUint32, given.rows);
  auto* found = Vector<int32_t>(arrays.Output(slots), Dtype::kInt32, given.rows);
  auto* positions = Vector<int32_t>(arrays.Output(admitted), Dtype::kInt32, given.rows);
  size_t count = 0;
  WithoutGil([&] { count = map.Touch(in, occurrences, given.rows, step, found, positions); });
  return count;
}

void Load(KeyMap& map, nb::handle entries, bool candidates, nb::handle slots) {
  Arrays arrays;
  const Matrix given = arrays.Input(entries);
  const auto* in = Vector<KeyEntry>(given, Dtype::kOther, given.rows);
  auto* found = Vector<int32_t>(arrays.Output(slots), Dtype::kInt32, given.rows);
  WithoutGil([&] { map.Load(in, given.rows, candidates, found); });
}

Bytes Read(const KeyMap& map, bool candidates, KeySnapshot& snapshot, int64_t since, nb::handle changed) {
  const Ids slots = Arrays().RowIds(changed, INT32_MAX);
  std::vector<bool> wanted(slots.empty() ? 0 : *std::max_element(slots.begin(), slots.end()) + 1);
  for (const int64_t slot : slots) wanted[slot] = true;
  using Records = std::vector<KeyRecord>;
  auto records = std::make_unique<Records>();
  WithoutGil([&] { *records = map.Read(candidates, snapshot, since, wanted); });
  records->reserve(1);  // NumPy takes no null pointer.
  const Records& kept = *records;
  const nb::capsule owner(records.release(), [](void* all) noexcept { delete static_cast<Records*>(all); });
  return Bytes(const_cast<KeyRecord*>(kept.data()), {kept.size() * sizeof(KeyRecord)}, owner);
}

void Draw(uint64_t seed, float mean, float deviation, nb::handle keys, nb::handle out) {
  Arrays arrays;
  const Matrix given = arrays.Input(keys), rows = arrays.Output(out);
  const auto* in = Vector<int64_t>(given, Dtype::kInt64, rows.rows);
  Require(rows.dtype == Dtype::kFloat32, "Start values are float32.");
  Pieces pieces;
  pieces.Add(0, rows.rows, kElementsLikeDraw * rows.width);
  WithoutGil([&] {
    pieces.Run([&](const Pieces::Piece& piece, int64_t) {
      DrawStartValues(seed, mean, deviation, in + piece.begin, piece.end - piece.begin, rows.width,
                      rows.As<float>() + piece.begin * rows.width);
    });
  });
}

}  // namespace

void BindKeys(nb::module_& module) {
  nb::class_<Reservation>(module, "Reservation")
      .def(nb::init<size_t>())
      .def("grow", [](nb::pointer_and_handle<Reservation> self, size_t bytes) {
        self.p->Grow(bytes);
        return Bytes(self.p->data<uint8_t>(), {bytes}, self.h);
      });
  nb::class_<KeySnapshot>(module, "KeySnapshot");
  nb::class_<KeyMap>(module, "KeyMap")
      .def(
          "__init__",
          [](KeyMap* self, uint32_t admit, std::optional<int32_t> expire, std::optional<int64_t> padding,
             int32_t most_keys, int32_t step) {
            Require(admit > 0 && expire.value_or(1) > 0 && most_keys > 0, "The settings must be positive.");
            new (self) KeyMap({admit, expire, padding, most_keys}, step);
          },
          nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg())
      .def("find", &Find)
      .def("touch", &Touch)
      .def("advance", [](KeyMap& map, int32_t step) { WithoutGil([&] { map.Advance(step); }); })
      .def("load", &Load)
      .def("snapshot", &KeyMap::Snapshot)
      .def("read", &Read)
      .def("stats", [](const KeyMap& map) {
        const KeyMapStats s = map.stats();
        return std::tuple(s.rows, s.candidates, s.admissions, s.expiries, s.slots, s.bytes);
      });
  module.def("draw_start_values", &Draw);
}

}  // namespace splitstep
