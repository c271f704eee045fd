#ifndef LOSSD_TESTS_CLIENT_WORKER_H_
#define LOSSD_TESTS_CLIENT_WORKER_H_

#include <atomic>
#include <thread>

#include "grpcpp/create_channel.h"
#include "lossd/tests/client/cpp/fixture.h"
#include "lossd/v1/service.grpc.pb.h"

namespace lossd::client {

inline const std::string kTokenizer = TokenizerFingerprint({{"a", 0}, {"b", 1}});

// Serves a model whose state depends on a token, its position and the tokens before it.
class Worker {
 public:
  Worker(const std::string& address, const std::string& name, int64_t width)
      : model_(Connect(address), {.rows = 101, .hidden = width}, name),
        stub_(grpc::CreateChannel(address, grpc::InsecureChannelCredentials())),
        stream_(stub_.Teach(&context_)) {
    v1::TeachRequest request;
    v1::TeacherSpec& spec = *request.mutable_spec();
    spec.set_name(name);
    *spec.mutable_head() = model_.request.head->spec().ref();
    spec.set_version(spec.head().version());
    spec.set_tokenizer(kTokenizer);
    v1::TeachResponse registered;
    CHECK(stream_->Write(request) && stream_->Read(&registered));
    thread_ = std::jthread([this] { Serve(); });
  }

  ~Worker() {
    context_.TryCancel();
    thread_.join();
    stream_->Finish();
  }

  int sequences() const { return sequences_; }
  void WaitForSequences(int count) const {
    for (int seen = sequences_; seen < count; seen = sequences_) sequences_.wait(seen);
  }

  std::vector<float> States(const std::vector<int64_t>& tokens) const {
    std::vector<float> states;
    int64_t row = 0;
    for (const int64_t token : tokens) {
      row = (3 * row + token + 1) % model_.rows;
      const auto first = model_.hidden.begin() + row * model_.width;
      states.insert(states.end(), first, first + model_.width);
    }
    return states;
  }

  // The model with the states of sequences that start at `offsets`, and zeros at padded entries.
  Problem Reading(const std::vector<int64_t>& ids, const std::vector<int64_t>& mask,
                  const std::vector<int64_t>& offsets) const {
    Problem problem = model_;
    problem.hidden.assign(ids.size() * problem.width, 0);
    std::vector<int64_t> prefix;
    for (size_t i = 0; i < ids.size(); ++i) {
      if (std::ranges::count(offsets, i) > 0) prefix.clear();
      if (mask[i] == 0) continue;
      prefix.push_back(ids[i]);
      const std::vector<float> states = States(prefix);
      std::copy(states.end() - problem.width, states.end(), &problem.hidden[i * problem.width]);
    }
    return problem;
  }

 private:
  void Serve() {
    v1::TeachRequest pull;
    pull.mutable_pull()->set_max_tokens(1000);
    for (v1::TeachResponse response; stream_->Write(pull) && stream_->Read(&response);) {
      for (const v1::TeacherSequence& sequence : response.work().sequences()) {
        const auto& ids = sequence.token_ids();
        const std::vector<float> states = States({ids.begin(), ids.end()});
        v1::TeachRequest answer;
        *answer.mutable_states()->mutable_token_ids() = ids;
        answer.mutable_states()->set_data(std::string_view(
            reinterpret_cast<const char*>(states.data()), states.size() * sizeof(float)));
        ++sequences_;
        sequences_.notify_all();
        stream_->Write(answer);
      }
    }
  }

  const Case model_;
  v1::LossService::Stub stub_;
  grpc::ClientContext context_;
  const std::unique_ptr<grpc::ClientReaderWriter<v1::TeachRequest, v1::TeachResponse>> stream_;
  std::atomic<int> sequences_ = 0;
  std::jthread thread_;
};

}  // namespace lossd::client

#endif  // LOSSD_TESTS_CLIENT_WORKER_H_
