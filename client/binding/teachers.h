#ifndef LOSSD_BINDING_TEACHERS_H_
#define LOSSD_BINDING_TEACHERS_H_

#include <cstdint>

#include "lossd/binding/python.h"
#include "lossd/client/tensor.h"

namespace lossd::binding {

using Integers = nb::ndarray<const int64_t, nb::c_contig, nb::device::cpu>;

// Of a copy, which the view holds.
client::TensorView ViewOf(const Integers& array);

}  // namespace lossd::binding

#endif  // LOSSD_BINDING_TEACHERS_H_
