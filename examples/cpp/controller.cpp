// Applies what `interlock pull` keeps in FOLDER/current, on ONNX Runtime's C++ library.
//
//     controller FOLDER < rows
//
// Each line of input is one step: the slot's inputs, then its signals. Each line of output is "model" and the command,
// or "fallback" and the reason. A real loop would load in another thread, and parse the gate once.

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <sstream>

namespace fs = std::filesystem;
using json = nlohmann::json;
using Row = std::vector<float>;

constexpr int kFormat = 1;

json read_json(const fs::path& path) { return json::parse(std::ifstream(path)); }

// A step is one row of floats. The manifest's gate says where each part lies in it, and what must hold.
class Model {
 public:
  Model(Ort::Env& env, const fs::path& folder, const json& manifest)
      : model_(manifest.at("model")), gate_(manifest.at("gate")), routing_(manifest.at("routing")) {
    if (!model_.at("binding").at("state").is_null()) throw std::runtime_error("this example runs no recurrent model");
    Ort::SessionOptions options;
    // The envelope was proved for the graph as written, so the runtime may fold constants and change nothing else.
    options.SetIntraOpNumThreads(1).SetGraphOptimizationLevel(ORT_ENABLE_BASIC);
    options.AddConfigEntry("session.disable_quant_qdq", "1");
    options.AddConfigEntry(
        "optimization.disable_specified_optimizers",
        "CommonSubexpressionElimination;ConstantSharing;DoubleQDQPairsRemover;FreeDimensionOverrideTransformer;"
        "GeluFusionL1;LayerNormFusionL1;Level1_RuleBasedTransformer;MatMulAddFusion;ReshapeFusion;"
        "SliceConcatToSpaceToDepthFusion;TransposeOptimizer");
    session_ = Ort::Session(env, (folder / "model.onnx").c_str(), options);
    const json golden = read_json(folder / "golden.json");
    training_ = golden.at("training_distance");
    check_golden(golden);
  }

  // Returns "admitted" and fills `command`, or else why the fallback must act.
  std::string step(const Row& given, Row& command) {
    std::string reason = judge(given);
    if (reason == "admitted" && routing_.at("max_consecutive") == streak_) reason = "cooldown";
    streak_ = reason == "admitted" ? streak_ + 1 : 0;
    if (reason == "admitted") command.assign(cells("value"), cells("value") + size("value"));
    return reason;
  }

 private:
  bool has(const std::string& part) const { return gate_.at("parts").contains(part); }
  bool gives(const std::string& role) const { return model_.at("binding").at("outputs").contains(role); }
  size_t size(const std::string& part) const { return gate_.at("parts").at(part).at("size"); }
  float* cells(const std::string& part) { return row_.data() + gate_.at("parts").at(part).at("start").get<size_t>(); }

  void fill(const Row& given) {
    row_.assign(gate_.at("width").get<size_t>(), NAN);
    std::copy(given.begin(), given.end(), row_.begin());
  }

  void run() {
    const std::string input = model_.at("binding").at("input");
    const int64_t shape[] = {1, static_cast<int64_t>(size("x"))};
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    const auto x = Ort::Value::CreateTensor<float>(memory, cells("x"), size("x"), shape, 2);
    std::vector<const char*> inputs{input.c_str()}, outputs;
    const json& roles = model_.at("binding").at("outputs");
    for (const json& name : roles) outputs.push_back(name.get_ref<const std::string&>().c_str());
    auto results = session_.Run(Ort::RunOptions{nullptr}, inputs.data(), &x, 1, outputs.data(), outputs.size());
    auto result = results.begin();
    for (const auto& role : roles.items()) {
      const auto info = result->GetTensorTypeAndShapeInfo();
      if (info.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT || info.GetElementCount() != size(role.key()))
        throw std::runtime_error("the output for " + role.key() + " has another type or size than the manifest's");
      std::copy_n((result++)->GetTensorData<float>(), size(role.key()), cells(role.key()));
    }
  }

  void check_golden(const json& golden) {
    for (size_t index = 0; index < golden.at("inputs").size(); ++index) {
      const Row x = golden.at("inputs").at(index);
      if (x.size() != size("x")) throw std::runtime_error("the golden vectors are for other inputs");
      fill(x);
      run();
      for (const auto& [role, rows] : golden.at("outputs").items())
        for (size_t at = 0; at < size(role); ++at) {
          const double expected = rows.at(index).at(at), allowed = golden.at("tolerance").at(role).at(at);
          if (!(std::abs(cells(role)[at] - expected) <= allowed))
            throw std::runtime_error("golden vector " + std::to_string(index) + " fails in " + role);
        }
    }
  }

  // Fills the cells that follow from the others. One that stays NaN fails its bound.
  void derive() {
    if (has("training_distance") && !training_.is_null()) {
      double nearest = INFINITY;
      for (const json& centre : training_.at("centres")) {
        double squared = 0;
        for (size_t at = 0; at < size("x"); ++at) {
          const double mean = training_.at("mean").at(at), scale = training_.at("scale").at(at), place = centre.at(at);
          squared += std::pow((row_[at] - mean) / scale - place, 2);
        }
        nearest = std::min(nearest, squared);
      }
      *cells("training_distance") = std::sqrt(nearest);
    }
    const std::string role = gives("logits") ? "logits" : "probabilities";
    if (!gives(role)) return;
    std::vector<double> scores(cells(role), cells(role) + size(role));
    if (!std::all_of(scores.begin(), scores.end(), [](double score) { return std::isfinite(score); })) return;
    if (!gives("value")) *cells("value") = std::max_element(scores.begin(), scores.end()) - scores.begin();
    std::sort(scores.rbegin(), scores.rend());
    if (role == "logits") {
      double top = scores[0], sum = 0;
      for (double& score : scores) sum += score = std::exp(score - top);
      for (double& score : scores) score /= sum;
    }
    if (has("confidence") && !gives("confidence")) *cells("confidence") = scores[0];
    if (has("margin")) *cells("margin") = scores[0] - scores[1];
  }

  bool within(const json& bound) const {
    const size_t start = bound.at("start");
    for (size_t at = 0; at < bound.at("low").size(); ++at)
      if (!(bound.at("low").at(at).get<float>() <= row_[start + at] &&
            row_[start + at] <= bound.at("high").at(at).get<float>()))
        return false;
    return true;
  }

  bool is_true(const json& condition) const {
    bool all = true;
    for (const json& inequality : condition.at("inequalities")) {
      double sum = 0;
      for (size_t at = 0; at < inequality.at("cells").size(); ++at)
        sum += inequality.at("weights").at(at).get<double>() * row_[inequality.at("cells").at(at).get<size_t>()];
      all = all && sum <= inequality.at("ceiling").get<double>();
    }
    return all != condition.at("negated").get<bool>();
  }

  std::string judge(const Row& given) {
    if (given.size() < size("x") || given.size() > size("x") + size("signals")) return "malformed_input";
    fill(given);
    for (const json& test : gate_.at("tests")) {
      if (test.contains("run")) {
        try {
          run();
        } catch (const std::exception&) {
          return "model_error";
        }
        derive();
      } else if (test.contains("conditions")) {
        const json& all = test.at("conditions");
        if (std::all_of(all.begin(), all.end(), [&](const json& each) { return is_true(each); }))
          return test.at("reason");
      } else if (!within(test)) {
        return test.at("reason");
      }
    }
    return "admitted";
  }

  json model_, gate_, routing_, training_;
  Ort::Session session_{nullptr};
  Row row_;
  int64_t streak_ = 0;
};

// Loads one folder and writes loaded.json, which `interlock pull` passes on to the daemon. If that fails, no model
// acts: the one before has yesterday's limits.
std::optional<Model> load(Ort::Env& env, const fs::path& folder, const fs::path& report) {
  std::optional<Model> model;
  json loaded = {{"serial", 0}, {"model", ""}};
  try {
    const json manifest = read_json(folder / "manifest.json");
    if (manifest.at("format") != kFormat) throw std::runtime_error("the manifest has another format");
    loaded["serial"] = manifest.at("serial");
    if (!manifest.at("model").is_null()) {
      model.emplace(env, folder, manifest);
      loaded["model"] = manifest.at("model").at("id");
    }
  } catch (const std::exception& error) {
    loaded["error"] = error.what();
  }
  const std::string text = loaded.dump(-1, ' ', false, json::error_handler_t::replace);
  const fs::path partial = report.string() + ".partial";
  std::ofstream(partial) << text;
  std::error_code ignored;  // a full disk must not stop the loop
  fs::rename(partial, report, ignored);
  std::cerr << "loaded " << text << '\n';
  return model;
}

int main(int count, char** arguments) {
  if (count != 2) {
    std::cerr << "usage: controller FOLDER < rows\n";
    return 2;
  }
  const fs::path home = arguments[1];
  Ort::Env env(ORT_LOGGING_LEVEL_FATAL, "controller");
  env.DisableTelemetryEvents();
  std::optional<Model> model;
  fs::path folder;
  std::cout.precision(9);
  for (std::string line; std::getline(std::cin, line);) {
    // Follow the link once, and read every file from where it led: the link may move at any moment.
    std::error_code absent;
    if (const fs::path now = fs::canonical(home / "current", absent); !absent && now != folder)
      model = load(env, folder = now, home / "loaded.json");

    Row given, command;
    std::istringstream words(line);
    for (std::string word; words >> word;) {
      char* end = nullptr;
      const float value = std::strtof(word.c_str(), &end);
      given.push_back(*end ? NAN : value);
    }
    const std::string reason = model ? model->step(given, command) : "no_model";
    std::cout << (reason == "admitted" ? "model" : "fallback " + reason);
    for (float value : command) std::cout << ' ' << value;
    std::cout << std::endl;
  }
}
