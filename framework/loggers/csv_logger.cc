#include "lockstep/framework/loggers/csv_logger.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/framework/errors.h"
#include "lockstep/framework/host/host.h"
#include "lockstep/framework/internal/text.h"

namespace lockstep {
namespace {

using Row = std::vector<std::string>;

std::string column_name(const std::string& key) {
  const bool formula = key.find_first_of("=+-@\t\r") == 0;
  return formula ? "'" + key : key;
}

std::string format_row(Row cells, size_t width) {
  cells.resize(std::max(cells.size(), width));
  for (std::string& cell : cells) {
    if (cell.find_first_of(",\"\r\n") == std::string::npos) continue;
    cell = fmt::format("\"{}\"", fmt::join(internal::split(cell, '"'), "\"\""));
  }
  return fmt::format("{}\n", fmt::join(cells, ","));
}

// The file may have been saved by a spreadsheet since, or cut off by a kill.
std::vector<Row> parse_rows(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  std::vector<Row> rows{{""}};
  bool quoted = false;
  char previous = 0;
  for (const char letter : text) {
    if (letter == '"') {
      if (!quoted && previous == '"') rows.back().back() += letter;
      quoted = !quoted;
    } else if (quoted || (letter != ',' && letter != '\r' && letter != '\n')) {
      rows.back().back() += letter;
    } else if (letter == ',') {
      rows.back().emplace_back();
    } else {
      rows.push_back({""});
    }
    previous = letter;
  }
  std::erase(rows, Row{""});
  return rows;
}

}  // namespace

void CsvLogger::reopen(const std::filesystem::path& folder) {
  VersionedLogger::reopen(folder);
  file_ = folder / "metrics.csv";
  columns_.clear();
}

void CsvLogger::rewrite(const std::vector<std::string>& new_columns) {
  FileSystem& files = current_host().files();
  std::vector<Row> rows = parse_rows(files.exists(file_) ? files.read(file_) : "");
  if (rows.empty()) rows.push_back({"epoch", "step"});
  Row& header = rows.front();
  if (std::ranges::count(header, "epoch") == 0 || std::ranges::count(header, "step") == 0) {
    throw IoError(fmt::format(
        "Cannot continue {}: it is not comma-separated UTF-8 with the columns epoch and step.",
        file_.string()));
  }
  for (const std::string& column : new_columns) {
    if (std::ranges::count(header, column) == 0) header.push_back(column);
  }
  std::string text;
  for (const Row& row : rows) text += format_row(row, header.size());
  write_atomically(files, file_, text);
  columns_ = header;
}

void CsvLogger::log_metrics(const LoggedValues& values, int64_t epoch, int64_t step) {
  std::map<std::string, std::string> cells{{"epoch", fmt::to_string(epoch)},
                                           {"step", fmt::to_string(step)}};
  std::vector<std::string> new_columns;
  for (const auto& [key, value] : values) {
    const std::string column = column_name(key);
    cells[column] = fmt::to_string(value);
    if (std::ranges::count(columns_, column) == 0) new_columns.push_back(column);
  }
  if (columns_.empty() || !new_columns.empty()) rewrite(new_columns);
  Row row;
  for (const std::string& column : columns_) row.push_back(cells[column]);
  current_host().files().append(file_, format_row(row, row.size()));
}

}  // namespace lockstep
