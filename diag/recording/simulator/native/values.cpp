// Gives real values to the small tensors that steer a program: masks, lengths, counters, token ids and scalars.
//
// Each of torch's CUDA operators first runs as it would, which records its launches. Device memory is host memory, so
// where its results are small, its CPU kernel then computes them in place. Larger tensors count as zeros.
// This is a library of its own, because it alone is compiled against torch.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>

#include <set>

extern "C" void diag_simulator_answer_reads(int64_t count);

namespace {
using c10::DispatchKey;
using c10::IValue;
using Values = std::vector<IValue>;

// Computing takes the host's time, which is being measured. So floats, which seldom steer, are kept only as scalars.
constexpr int64_t KEPT_INTEGERS = 65536, KEPT_FLOATS = 16;
const std::set<std::string> COUNTING = {"nonzero", "_unique", "_unique2", "unique_dim", "unique_consecutive"};
// A check of values that nobody has must pass, or the program would stop there.
const std::set<std::string> TRUE_IF_UNKNOWN = {"all", "_is_all_true"};
// Other private operators may trust their indices, and those can be wrong here.
const std::set<std::string> SAFE_PRIVATE = {"_unique", "_unique2", "_index_put_impl_"};
const std::set<std::string> UNTOUCHED = {"set_", "resize_", "resize_as_", "record_stream", "_resize_output_"};

thread_local bool outer_operator_writes = false;

bool on_device(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_cuda() && tensor.layout() == at::kStrided && !tensor.is_nested();
}

bool is_kept(const at::Tensor& tensor) {
  return tensor.numel() <= (c10::isIntegralType(tensor.scalar_type(), true) ? KEPT_INTEGERS : KEPT_FLOATS);
}

template <class Visit>
void for_device_tensors(const IValue& value, Visit&& visit) {
  if (value.isTensor() && on_device(value.toTensor())) visit(value.toTensor());
  if (value.isList())
    for (const IValue& item : value.toListRef()) for_device_tensors(item, visit);
}

bool all_kept(const IValue& value) {
  bool kept = true;
  for_device_tensors(value, [&](const at::Tensor& tensor) { kept &= is_kept(tensor); });
  return kept;
}

at::Tensor on_host(const at::Tensor& tensor) {
  auto options = at::TensorOptions(tensor.dtype());
  if (!tensor.numel()) return at::zeros(tensor.sizes(), options);
  if (!is_kept(tensor)) return at::zeros({}, options).expand(tensor.sizes());
  return at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(), options);
}

IValue on_host(const IValue& value) {
  if (value.isTensor()) return on_device(value.toTensor()) ? on_host(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto items = value.toList().copy();
  for (size_t i = 0; i < items.size(); i++) items.set(i, on_host(items.get(i)));
  return items;
}

// Keeps our own operators from autograd, autocast, Python modes and the profiler.
struct Unseen {
  at::DisableRecordFunctionGuard profiler;
  c10::impl::ForceDispatchKeyGuard keys{c10::default_included_set,
                                        c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

class Operator : public c10::OperatorKernel {
 public:
  Operator(const c10::OperatorHandle& op, const std::string& name)
      : cuda_kernel_(op.getComputedKernelForDispatchKey(DispatchKey::CUDA)),
        is_pointwise_(op.hasTag(at::Tag::pointwise) || name == "copy_"),
        counts_(COUNTING.count(name)),
        true_if_unknown_(TRUE_IF_UNKNOWN.count(name)),
        writes_(op.schema().is_mutable()) {
    const auto& arguments = op.schema().arguments();
    bool makes_tensors = std::any_of(arguments.begin(), arguments.end(), [](auto& a) { return a.name() == "device"; });
    bool is_safe = name[0] != '_' || SAFE_PRIVATE.count(name) || name.rfind("_foreach_", 0) == 0;
    can_compute_ = is_safe && !makes_tensors && !op.hasTag(at::Tag::nondeterministic_seeded) &&
                   op.hasComputedKernelForDispatchKey(DispatchKey::CPU);
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    // An in-place operator is computed once, as a whole, and not again in the parts that its CUDA kernel calls.
    if (writes_ && outer_operator_writes) return cuda_kernel_.callBoxed(op, keys, stack);
    const Values arguments(stack->end() - op.schema().arguments().size(), stack->end());
    bool known = can_compute_ && (is_pointwise_ || std::all_of(arguments.begin(), arguments.end(), all_kept));
    {
      Launching launching(writes_ && known, counts_ ? count(op, arguments, known) : -1);
      cuda_kernel_.callBoxed(op, keys, stack);
    }
    const Values results = writes_ ? written(op, arguments) : Values(stack->end() - op.schema().returns().size(), stack->end());
    bool any_kept = false;
    for (const IValue& result : results) for_device_tensors(result, [&](auto& tensor) { any_kept |= is_kept(tensor); });
    if (!any_kept) return;
    Unseen unseen;
    bool computed = known && std::all_of(results.begin(), results.end(), all_kept) && compute(op, arguments, results);
    if (!computed && (!writes_ || true_if_unknown_)) fill(results);
  }

 private:
  struct Launching {
    Launching(bool writes, int64_t count) : was_writing(outer_operator_writes), answers(count >= 0) {
      outer_operator_writes |= writes;
      if (answers) diag_simulator_answer_reads(count);
    }
    ~Launching() {
      outer_operator_writes = was_writing;
      if (answers) diag_simulator_answer_reads(-1);
    }
    bool was_writing, answers;
  };

  static Values written(const c10::OperatorHandle& op, const Values& arguments) {
    Values found;
    for (size_t i = 0; i < arguments.size(); i++) {
      const c10::AliasInfo* alias = op.schema().arguments()[i].alias_info();
      if (alias && alias->isWrite()) found.push_back(arguments[i]);
    }
    return found;
  }

  // Empty where the CPU kernel refuses, as for a dtype that it lacks or an index that a missing value made.
  static std::optional<Values> on_cpu(const c10::OperatorHandle& op, const Values& arguments) {
    Values stack;
    try {
      for (const IValue& argument : arguments) stack.push_back(on_host(argument));
      op.callBoxed(stack);
    } catch (const std::exception&) {
      return {};
    }
    return stack;
  }

  // The size of a result that depends on the data. Without the data, it is the largest that it could be.
  int64_t count(const c10::OperatorHandle& op, const Values& arguments, bool known) const {
    Unseen unseen;
    if (known && !writes_)
      if (auto results = on_cpu(op, arguments)) return (*results)[0].toTensor().size(0);
    return arguments[0].toTensor().numel();
  }

  bool compute(const c10::OperatorHandle& op, const Values& arguments, const Values& results) const {
    auto computed = on_cpu(op, arguments);
    for (size_t i = 0; computed && !writes_ && i < results.size(); i++) {
      if (!results[i].isTensor() || !on_device(results[i].toTensor())) continue;
      const at::Tensor &result = results[i].toTensor(), &value = (*computed)[i].toTensor();
      if (value.defined() && value.sizes() == result.sizes()) on_host(result).copy_(value);
    }
    return computed.has_value();
  }

  // Fresh memory holds whatever was there before, and a run must not depend on that.
  void fill(const Values& results) const {
    for (const IValue& result : results)
      for_device_tensors(result, [&](const at::Tensor& tensor) {
        if (is_kept(tensor) && tensor.numel() && tensor.is_non_overlapping_and_dense())
          memset(const_cast<void*>(tensor.const_data_ptr()), true_if_unknown_, tensor.nbytes());
      });
  }

  c10::SafeKernelFunction cuda_kernel_;
  bool is_pointwise_, counts_, true_if_unknown_, writes_, can_compute_;
};

bool returns_view(const c10::FunctionSchema& schema) {
  auto is_view = [](const c10::Argument& result) { return result.alias_info() && !result.alias_info()->isWrite(); };
  return std::any_of(schema.returns().begin(), schema.returns().end(), is_view);
}

struct Quiet : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};
}  // namespace

extern "C" void diag_simulator_keep_values() {
  auto& dispatcher = c10::Dispatcher::singleton();
  auto* registrations = new std::vector<c10::RegistrationHandleRAII>;  // for the life of the process
  Quiet quiet;  // about replacing kernels
  c10::WarningUtils::WarningHandlerGuard warnings(&quiet);
  for (const c10::OperatorName& full_name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(full_name);
    if (!op || full_name.name.rfind("aten::", 0) != 0) continue;
    std::string name = full_name.name.substr(strlen("aten::"));
    bool reaches_device = op->hasKernelForDispatchKey(DispatchKey::CUDA) || name == "copy_" || name == "_is_all_true";
    if (!reaches_device || UNTOUCHED.count(name) || returns_view(op->schema())) continue;
    auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Operator>(*op, name));
    registrations->push_back(dispatcher.registerImpl(full_name, DispatchKey::CUDA, std::move(kernel), std::nullopt,
                                                     nullptr, "diag's simulated GPU"));
  }
}
