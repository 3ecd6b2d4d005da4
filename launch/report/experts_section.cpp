#include "core/model/spec.h"
#include "launch/report/sections.h"
#include "launch/run/routing_record.h"

namespace conclave {
namespace {

// Tokens are quoted as in JSON, so that their spaces and line breaks can be seen.
std::vector<TableRow> favourites_table(const Json& experts) {
  std::vector<TableRow> rows{
      {"Expert", "Tokens, with the share of their occurrences that it gets"}};
  for (const Json& favourites : experts) {
    std::string cell;
    for (const Json& token : favourites)
      cell += concat(to_line(token.at("text")), " ",
                     fixed(100 * token.at("share").get<double>(), 0), "%   ");
    rows.push_back({concat(rows.size() - 1), cell});
  }
  return rows;
}

void add_routing(const Json& record, const Path& file, const std::string& name, ReportPage& page) {
  if (whole_number(record.at("version")) > routing_version)
    reject(file.string(), ": this file has a later format version; use a newer Conclave");
  const std::vector<int64_t> layers = whole_numbers(record.at("layers"));
  for (int number = 1; const Json& set : record.at("sets")) {
    const std::string set_name = set.at("name");
    page.figure(concat(name, "-set-", number++),
                concat("On ", set_name.empty() ? "the validation set" : set_name, ", at step ",
                       whole_number(record.at("step"))),
                load_map(set.at("expert_tokens"), layers));
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    page.open_details(concat("The tokens that each expert favours in layer ", layers[i]),
                      i + 1 == layers.size());
    page.table(favourites_table(record.at("favourites").at(i)), /*is_of_text=*/true);
    page.close_details();
  }
}

}  // namespace

void add_experts(const std::vector<Variant>& variants, ReportPage& page) {
  page.heading("Load by layer and expert");
  bool is_first = true;
  for (size_t i = 0; i < variants.size(); ++i) {
    const RunRecord& run = variants[i].runs[0];
    if (run.config.moe.num_experts < 2) continue;
    const std::string name = concat("load-", i + 1);
    page.open_details(concat(variants[i].label, ", seed ", run.config.seed),
                      std::exchange(is_first, false));
    page.figure(name, concat("In training, at step ", run.step),
                load_map(run.expert_tokens, ModelSpec(run.config).moe_layers));
    if (const Path file = run.folder / "routing.json"; std::filesystem::exists(file))
      with_json_file<Json>(file,
                           [&](const Json& record) { add_routing(record, file, name, page); });
    page.close_details();
  }
}

}  // namespace conclave
