#pragma once

#include <variant>

#include "core/model/layers/attention/gqa_spec.h"
#include "core/model/layers/attention/latent_spec.h"
#include "core/model/layers/recurrent/recurrent_spec.h"

namespace conclave {

// Every kind of mixer. A layer has the last kind that claims it. mixer_spec.h says what a kind has.
using MixerSpec = std::variant<GqaSpec, LatentSpec, RecurrentSpec>;

}  // namespace conclave
