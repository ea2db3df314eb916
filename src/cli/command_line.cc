#include "src/cli/command_line.h"

#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kvfold/limits.h"
#include "src/cli/catalog.h"
#include "src/core/messages.h"

namespace kvfold::cli {
namespace {

constexpr int kUsageError = 2;

CLI::Option* AddList(CLI::App& command, const std::string& name, std::vector<std::string>& words,
                     const std::string& type, const std::string& help) {
  // One argument at a time, so that a list never swallows the file after it.
  return command.add_option(name, words, help)
      ->delimiter(',')
      ->allow_extra_args(false)
      ->option_text(type + ",...");
}

void AddFormats(CLI::App& command, std::vector<std::string>& formats) {
  AddList(command, "-f,--format", formats, "FORMAT",
          "A preset, KEYS/VALUES, one codec for both, \"presets\" or \"all\". Default: the plain "
          "formats, the presets and ggml's usual pairs");
}

void AddDevice(CLI::App& command, DeviceOptions& options) {
  const std::string group = "DEVICE";
  command
      .add_option("--device", options.device,
                  "cpu, cuda or cuda:N. Default: the GPU if there is one")
      ->option_text("DEVICE")
      ->group(group);
  command
      .add_option("--threads", options.threads, "The most CPU threads to use. Default: all cores")
      ->check(CLI::Range(0, 1 << 16))
      ->option_text("N")
      ->group(group);
  command.add_flag("--portable", options.portable, "Avoid architecture-specific kernels")
      ->group(group);
}

std::string ModelHelp() {
  return absl::StrCat(absl::StrJoin(ModelNames(), ", "), ". Default: ", kDefaultModel);
}

CLI::App* AddEval(CLI::App& app, EvalOptions& options) {
  CLI::App& eval =
      *app.add_subcommand("eval", "Measure each format's error on a model's activations");
  eval.add_option("FILE", options.file,
                  "A .safetensors file. Default: a built-in sample from a real model")
      ->type_name("");
  AddFormats(eval, options.formats);
  eval.add_option("-q,--queries", options.queries,
                  "Use the last N queries. Default: up to 256, fewer over a long context")
      ->check(CLI::Range(1, kMaxBatch))
      ->option_text("N");
  eval.add_option("--prefix", options.hints.prefix,
                  "Use the tensors whose names start with this, such as layers.12")
      ->option_text("TEXT");
  eval.add_option("--layout", options.hints.layout,
                  "token-major or head-major: which axis comes first, if the shapes leave doubt")
      ->check(CLI::IsMember({"token-major", "head-major"}))
      ->option_text("LAYOUT");
  AddDevice(eval, options.device);
  eval.footer(
      R"(FILE holds one layer's q, k and v (or query, key and value) after RoPE, in f16, bf16 or f32,
as [tokens, heads, head_dim] or [1, heads, tokens, head_dim]. q may hold only the last tokens.

Example:
  python tools/capture_sample/capture_sample.py --model Qwen/Qwen3-8B mine.safetensors
  kvfold eval mine.safetensors --format presets,f16/turbo3)");
  return &eval;
}

void AddAttendOptions(CLI::App& bench, BenchOptions& options) {
  const std::vector<CLI::Option*> added = {
      AddList(bench, "-s,--size", options.sizes, "SIZE",
              "BATCHxCONTEXT, as below. Default: 1x8k, and on a GPU also 1x32k and 32x8k"),
      AddList(bench, "--batch", options.batches, "N",
              "Adds the size of each batch with each --context"),
      AddList(bench, "--context", options.contexts, "N",
              "Tokens in each sequence, queries included"),
      AddList(bench, "-q,--queries", options.queries, "N",
              "Queries per sequence: 1 is decode, a few are drafts, many are prefill. Default: 1"),
      bench.add_option("--window", options.window, "A sliding window, in place of the model's")
          ->option_text("N"),
      bench.add_option("--softcap", options.softcap, "A cap on logits, in place of the model's")
          ->option_text("X"),
      bench.add_flag("--sinks", options.sinks, "Add attention sinks"),
      bench.add_flag("--alibi", options.alibi, "Add ALiBi slopes"),
      bench.add_flag("--exact-tail", options.exact_tail,
                     "Pass the new tokens' uncompressed keys and values"),
      bench
          .add_option("--exact-window", options.exact_window,
                      "Pass those of each sequence's last N tokens instead")
          ->option_text("N")
          ->excludes("--exact-tail"),
  };
  for (CLI::Option* option : added) option->group("ATTEND");
}

CLI::App* AddBench(CLI::App& app, BenchOptions& options) {
  CLI::App& bench =
      *app.add_subcommand("bench", "Time attention or store against the memory floor");
  bench
      .add_option_function<std::string>(
          "--op", [&options](const std::string& op) { options.store = op == "store"; },
          "attend (the default) or store")
      ->check(CLI::IsMember({"attend", "store"}))
      ->option_text("OP");
  AddList(bench, "-m,--model", options.models, "MODEL",
          absl::StrCat("\"all\", or any of ", ModelHelp()));
  AddList(bench, "--shape", options.shapes, "Q/KV/D",
          "Query heads, KV heads and head size, such as 32/8/128");
  AddFormats(bench, options.formats);
  AddList(bench, "--page-size", options.page_sizes, "N",
          "Tokens per page, or \"unpaged\". Default: 16, or the model's own");
  AddList(bench, "--layout", options.layouts, "LAYOUT",
          "head-major (the default), token-major, or separate as in ggml");
  bench.add_flag("--key-balance", options.key_balance, "Give the cache a key balance");
  bench.add_flag("--no-baseline", options.no_baseline, "Skip the comparison with bf16");
  bench
      .add_option("--seconds", options.seconds,
                  "Time to sample each case. Default: 0.04 on a GPU, 0.1 on a CPU")
      ->option_text("S");
  AddAttendOptions(bench, options);
  AddList(bench, "--tokens", options.tokens, "N", "Tokens per call. Default: 64,8k")
      ->group("STORE");
  AddDevice(bench, options.device);
  bench.footer(R"(Every combination of the lists is one row. k is 1024.

Sizes:
  32x8k                     32 sequences of 8192 tokens
  32x1k-16k                 random lengths in that range
  1x128k+31x1k              one long among many short
  1x32k:2k                  2048 queries at the end of 32k tokens
  28x8k+3x8k:4+1x8k:512     decode, drafts and a prompt chunk in one call

Examples:
  kvfold bench --model qwen3-30b-a3b --format presets --size 1x32k,32x8k
  kvfold bench --op store --format turboquant_k8v4 --tokens 64,8k)");
  return &bench;
}

CLI::App* AddFormatsCommand(CLI::App& app, FormatsOptions& options) {
  CLI::App& formats =
      *app.add_subcommand("formats", "List cache sizes, and how many tokens fit in memory");
  CLI::Option* model =
      formats.add_option("-m,--model", options.model, ModelHelp())->option_text("MODEL");
  CLI::Option* shape = formats
                           .add_option("--shape", options.shape,
                                       "Query heads, KV heads and head size, such as 32/8/128")
                           ->excludes(model)
                           ->option_text("Q/KV/D");
  formats.add_option("--layers", options.layers, "Layers of that shape. Default: 1")
      ->check(CLI::Range(1, 4096))
      ->needs(shape)
      ->option_text("N");
  AddFormats(formats, options.formats);
  formats
      .add_option("--context", options.context,
                  "Give the size of this many tokens. Default: " + options.context)
      ->option_text("N");
  formats
      .add_option("--memory", options.memory,
                  "Count the tokens that fit in this. Default: " + options.memory)
      ->option_text("SIZE");
  formats.footer("Example:\n  kvfold formats --model llama3-70b --context 128k --memory 40GB");
  return &formats;
}

}  // namespace

std::variant<CommandLine, int> ParseCommandLine(int argc, char** argv) {
  CLI::App app("Attention straight from compressed KV caches.", "kvfold");
  app.require_subcommand(0, 1);
  app.get_formatter()->enable_footer_formatting(false);
  CommandLine line;
  CLI::App* const eval = AddEval(app, line.eval.emplace());
  CLI::App* const bench = AddBench(app, line.bench.emplace());
  CLI::App* const formats = AddFormatsCommand(app, line.formats.emplace());
  app.footer("Start with `kvfold eval`. Each command has its own --help.");
  for (CLI::App* command : {eval, bench, formats}) {
    command->add_flag("--json", line.json, "Print one JSON object in place of the table");
  }
  bench
      ->add_option("--cases", line.bench_cases,
                   "Run each line of this file (- is stdin) as more options, all in one process")
      ->option_text("FILE");
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::CallForHelp();
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (!eval->parsed()) line.eval.reset();
  if (!bench->parsed()) line.bench.reset();
  if (!formats->parsed()) line.formats.reset();
  return line;
}

absl::StatusOr<BenchOptions> ParseBenchLine(const std::string& line, BenchOptions options) {
  CLI::App app;
  app.set_help_flag();
  AddBench(app, options);
  try {
    app.parse("bench " + line);
  } catch (const CLI::ParseError& error) {
    return Invalid(error.what());
  }
  return options;
}

}  // namespace kvfold::cli
