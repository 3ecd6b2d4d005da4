#pragma once

#include <memory>

#include "core/config.h"
#include "core/model/catalogue.h"

namespace conclave {

// The weights of `config`'s model, from those of a model like it with one expert. That expert is
// copied into each of the new ones, and the routers start afresh.
std::shared_ptr<const TensorSource> upcycle(std::shared_ptr<const TensorSource> dense,
                                            const Config& config);

}  // namespace conclave
