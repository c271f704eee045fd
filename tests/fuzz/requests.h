// Streams of requests that the server accepts, for the fuzzer to mutate, interleave and break off.
// Heads, teachers and accumulators have a few fixed names, so that streams meet.

#ifndef LOSSD_TESTS_FUZZ_REQUESTS_H_
#define LOSSD_TESTS_FUZZ_REQUESTS_H_

#include <deque>
#include <string>

#include "lossd/tests/fuzz/choices.h"
#include "lossd/v1/service.pb.h"

namespace lossd::fuzz {

// Each is named by its number. Teacher i has head i.
inline constexpr int kHeads = 4;

v1::HeadRef HeadNamed(int head);

std::deque<v1::PutHeadRequest> Upload(int head, Choices& choices);
std::deque<v1::ComputeRequest> Call(Choices& choices);
std::deque<v1::ComputeDistributionRequest> DistributionCall(Choices& choices);
v1::ReadAccumulatorRequest Read(Choices& choices);
v1::ReadTeacherHeadRequest HeadRead(Choices& choices);
v1::ReadTeacherStatesRequest StatesRead(Choices& choices);

// The first message of a worker, and its answer for one sequence.
v1::TeachRequest Registration(int teacher, Choices& choices);
std::deque<v1::TeachRequest> Answer(int teacher, const v1::TeacherSequence& sequence,
                                    Choices& choices);

// That many tokens in all, in sequences that often repeat.
v1::TeacherTokens Tokens(int count, Choices& choices);

}  // namespace lossd::fuzz

#endif  // LOSSD_TESTS_FUZZ_REQUESTS_H_
