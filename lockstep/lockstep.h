// The whole public API, apart from the opt-in headers dist/mpi.h and kernels/backend.h.
#pragma once

#include "lockstep/core/autograd.h"
#include "lockstep/core/factories.h"
#include "lockstep/core/grad_mode.h"
#include "lockstep/core/random.h"
#include "lockstep/core/tensor.h"
#include "lockstep/kernels/threads.h"
#include "lockstep/nn/module.h"
#include "lockstep/nn/optim/adam.h"
#include "lockstep/nn/optim/clip.h"
#include "lockstep/nn/optim/schedule.h"
#include "lockstep/nn/optim/sgd.h"
#include "lockstep/nn/safetensors.h"
#include "lockstep/train/stop.h"
