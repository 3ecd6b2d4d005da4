#include "launch/report/sections.h"

namespace conclave {
namespace {

// Neighbouring steps are averaged, so that there are at most 200 points.
Series by_step(const std::string& label, const Curve& curve) {
  const size_t each = curve.size() / 200 + 1;
  Series series{
      label, {}, curve.size() > 40 ? Series::Style::line : Series::Style::line_and_markers};
  std::vector<double> steps;
  std::vector<double> values;
  for (const auto& [step, value] : curve) {
    steps.push_back(static_cast<double>(step));
    values.push_back(value);
    if (values.size() == each || step == curve.rbegin()->first)
      series.points.push_back(
          {mean_of(std::exchange(steps, {})), mean_of(std::exchange(values, {}))});
  }
  return series;
}

void add_chart(const std::string& name, const std::string& title, const std::string& axis,
               const std::vector<Series>& series, ReportPage& page) {
  page.figure(name, title + " against steps", line_chart(series, {"steps", axis}));
}

void add_scores(const RunRecord& run, ReportPage& page) {
  std::vector<Series> series;
  std::vector<TableRow> rows{{"Validation", "First", "At step", "Last", "At step"}};
  const auto add_row = [&](const std::string& label, const Curve& curve) {
    if (curve.empty()) return;
    const auto [first, last] = std::pair(*curve.begin(), *curve.rbegin());
    rows.push_back({label, fixed(first.second, 4), concat(first.first), fixed(last.second, 4),
                    concat(last.first)});
  };
  add_row("loss", run.val_loss);
  for (const auto& [kind, curves] :
       {std::pair{"score on ", &run.scores}, {"acc_norm on ", &run.accuracies}}) {
    for (const auto& [name, curve] : *curves) {
      series.push_back(by_step(kind + name, curve));
      add_row(kind + name, curve);
    }
  }
  add_chart("scores-by-step", "Scores", "score", series, page);
  if (rows.size() > 1) page.table(rows);
}

void add_objective(const RunRecord& run, ReportPage& page) {
  for (const auto& [key, title] : {std::pair<std::string, const char*>{"reward", "Mean reward"},
                                   {"completion_tokens", "Tokens in a completion"},
                                   {"entropy", "Entropy (nats)"},
                                   {"flat_group_share", "Share of groups with nothing to learn"},
                                   {"kl", "KL divergence from the reference"},
                                   {"reward_margin", "Reward margin"},
                                   {"reward_accuracy", "Reward accuracy"}}) {
    std::vector<Series> series;
    for (const auto& [label, name] : {std::pair{"training", key}, {"validation", "val_" + key}}) {
      if (run.of_objective.contains(name))
        series.push_back(by_step(label, run.of_objective.at(name)));
    }
    add_chart(key + "-by-step", title, key, series, page);
  }
}

std::string with_reward(const std::string& label, const Json& answer) {
  const Json reward = answer.value("reward", Json());
  return reward.is_number() ? concat(label, ", reward ", with_prefix(reward)) : label;
}

// The answers of two steps to one prompt stand side by side.
void add_answers(const std::string& heading, const std::map<int64_t, Json>& by_step,
                 ReportPage& page) {
  page.heading(heading);
  std::vector<std::vector<ReportPage::Text>> groups;
  for (const auto& [step, answers] : by_step) {
    for (const Json& answer : answers) {
      const std::string prompt = answer["prompt"];
      const auto asks_it = [&](const auto& group) { return group[0].text == prompt; };
      auto group = std::ranges::find_if(groups, asks_it);
      if (group == groups.end()) {
        group = groups.insert(group, {{"Prompt", prompt}});
        if (answer.value("answer", Json()).is_string())
          group->push_back({"Reference", answer["answer"]});
      }
      group->push_back({with_reward(concat("Step ", step), answer), answer["completion"]});
    }
  }
  for (const std::vector<ReportPage::Text>& group : groups) page.texts(group);
}

}  // namespace

void add_progress(const RunRecord& run, ReportPage& page) {
  page.heading("Progress");
  const Series training = by_step("training", run.loss);
  const Series validation = by_step("validation", run.val_loss);
  if (run.config.trains_by(ObjectiveChoice::distill)) {
    add_chart("loss-by-step", "Divergence from the teacher", "KL divergence", {training}, page);
    add_chart("cross-entropy-by-step", "Cross-entropy", "loss", {validation}, page);
  } else if (!run.config.trains_by(ObjectiveChoice::grpo)) {  // whose loss shows no progress
    add_chart("loss-by-step", "Loss", "loss", {training, validation}, page);
  }
  add_scores(run, page);
  add_objective(run, page);
  add_answers("Answers, before and after", run.samples, page);
  add_answers("Completions that were trained on", run.completions, page);
  page.heading("The run");
}

}  // namespace conclave
