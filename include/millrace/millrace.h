#pragma once

// IWYU pragma: begin_exports
#include <millrace/balance.h>
#include <millrace/checkpoint.h>
#include <millrace/defaults.h>
#include <millrace/error.h>
#include <millrace/exported.h>
#include <millrace/interrupt.h>
#include <millrace/loss.h>
#include <millrace/model.h>
#include <millrace/optimizer.h>
#include <millrace/options.h>
#include <millrace/pipeline.h>
#include <millrace/plan.h>
#include <millrace/planner.h>
#include <millrace/profile.h>
#include <millrace/safetensors.h>
#include <millrace/script.h>
#include <millrace/sequence.h>
#include <millrace/system.h>
#include <millrace/value.h>
// IWYU pragma: end_exports
