// The functions that Paddle calls as kernels. Each hands its arguments to Python, and throws if Python failed.
//
// An exception can't pass through Python's own frames, so it has to start on this side of them. This file links to
// neither Paddle nor Python: plugin_api.py gives it the few addresses that it needs.

#include <cxxabi.h>

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <string>
#include <string_view>
#include <type_traits>
#include <typeinfo>
#include <utility>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

// One letter for each argument, as signatures.py spells them.
constexpr std::string_view SIGNATURES[] = {
    "TTTTOfbbbsRRRR",          // flashmask_attention
    "TTTTTTTTfbRRR",           // flashmask_attention_grad
    "TTTTOfbRR",               // flashmask_attention_v2
    "TTTTTTOTfbRRR",           // flashmask_attention_v2_grad
    "TTTOOfbbbsRRRR",          // flash_attn
    "TTTTTTOTfbRRR",           // flash_attn_grad
    "TTTOOOOfbiifibbiRR",      // flash_attn_v3
    "TTTTTTfbiifiRRR",         // flash_attn_v3_grad
};
constexpr std::size_t OPERATOR_COUNT = std::size(SIGNATURES);

template <char Letter>
using Argument = std::conditional_t<
    Letter == 'f', float,
    std::conditional_t<Letter == 'b', bool, std::conditional_t<Letter == 'i', std::int32_t, void*>>>;

// Python sets the code to 0 as its last step, so a failure that escapes its handler is still a failure.
struct Outcome {
    std::int32_t code = 6;  // Paddle's PRECONDITION_NOT_MET, which becomes a RuntimeError.
    char message[2048] = "the attention kernel was interrupted";
};

// A static graph gives a context. A dynamic one gives the arguments, of which Python gets the addresses.
using Handler = void (*)(void* context, void** arguments, Outcome* outcome);

struct Entry {
    void* from_context;
    void* from_arguments;
};

// Paddle's bindings turn its own EnforceNotMet into a Python exception, and end the process on most other types.
struct ErrorSummary {
    std::int32_t code;
    std::string message;
};
struct ErrorClass {
    void (*construct)(void* error, const ErrorSummary& summary, const char* file, int line);
    void (*destroy)(void* error);
    std::type_info* type;
};
constexpr std::size_t ERROR_BYTES = 1024;  // Over ten times its size in Paddle 3.3.

ErrorClass error_class;
Handler handlers[OPERATOR_COUNT];

void call(Handler handler, void* context, void** arguments) {
    Outcome outcome;
    handler(context, arguments, &outcome);
    if (outcome.code == 0) return;
    void* error = abi::__cxa_allocate_exception(ERROR_BYTES);
    error_class.construct(error, ErrorSummary{outcome.code, outcome.message}, __FILE__, __LINE__);
    abi::__cxa_throw(error, error_class.type, error_class.destroy);
}

template <std::size_t Operator>
void from_context(void* context) {
    call(handlers[Operator], context, nullptr);
}

template <std::size_t Operator, typename... Arguments>
void from_arguments(void* /* device context */, Arguments... arguments) {
    void* addresses[] = {&arguments...};
    call(handlers[Operator], nullptr, addresses);
}

template <std::size_t Operator, std::size_t... Position>
Entry entry_of(std::index_sequence<Position...>) {
    return {reinterpret_cast<void*>(&from_context<Operator>),
            reinterpret_cast<void*>(&from_arguments<Operator, Argument<SIGNATURES[Operator][Position]>...>)};
}

template <std::size_t... Operator>
Entry entry_at(std::size_t number, std::index_sequence<Operator...>) {
    const Entry entries[] = {entry_of<Operator>(std::make_index_sequence<SIGNATURES[Operator].size()>())...};
    return entries[number];
}

}  // namespace

EXPORT void flashmask_set_error_class(const ErrorClass* given) { error_class = *given; }

// Returns the two functions that lead to `handler`, or nulls if that operator has another signature here.
EXPORT Entry flashmask_entry(std::size_t number, const char* signature, Handler handler) {
    if (number >= OPERATOR_COUNT || SIGNATURES[number] != signature) return {};
    handlers[number] = handler;
    return entry_at(number, std::make_index_sequence<OPERATOR_COUNT>());
}
