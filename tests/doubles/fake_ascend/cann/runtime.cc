// Errors, contexts and the journal.
#include "runtime.h"

#include <cstdarg>
#include <cstdio>

namespace fake {
namespace {

struct Context {
  bool created = false;
} contexts[kDevices];

thread_local Context* thread_context = nullptr;
thread_local std::string recent_error;
std::string& journal_text = *new std::string;  // Paddle still calls us while static objects are being destroyed

}  // namespace

Counters counters;

std::string format(const char* pattern, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, pattern);
  vsnprintf(text, sizeof text, pattern, arguments);
  va_end(arguments);
  return text;
}

std::recursive_mutex& lock() {
  static auto* mutex = new std::recursive_mutex;
  return *mutex;
}

int entry(const std::string& name, const std::function<void()>& body) {
  std::lock_guard guard(lock());
  try {
    body();
    return 0;
  } catch (const Refusal& refusal) {
    recent_error = name + ": " + refusal.message;
    if (refusal.code != kDeviceFault) journal("\"refusal\": \"" + recent_error + "\"");
    return refusal.code;
  }
}

void journal(const std::string& fields) { journal_text += "{" + fields + "}\n"; }

int current_device() {
  REQUIRE_OR(kNoContext, thread_context, "this thread has no context; call aclrtSetCurrentContext or aclrtSetDevice");
  return thread_context - contexts;
}

}  // namespace fake

using namespace fake;

extern "C" {

// As in CANN, the message belongs to the thread, and reading it clears it.
const char* aclGetRecentErrMsg() {
  thread_local std::string message;
  message = std::move(recent_error);
  recent_error.clear();
  return message.empty() ? nullptr : message.c_str();
}

const char* aclrtGetSocName() { return "Ascend910B1 (test double)"; }

int aclrtSetDevice(int32_t device) {
  return entry(__func__, [&] {
    REQUIRE_OR(107001, 0 <= device && device < kDevices, "there is no device %d", device);
    thread_context = contexts + device;
    thread_context->created = true;
  });
}

int aclrtGetDevice(int32_t* device) {
  return thread_context ? entry(__func__, [&] { *device = current_device(); }) : kNoContext;
}

int aclrtGetCurrentContext(void** context) {
  *context = thread_context;
  return thread_context ? 0 : kNoContext;
}

int aclrtSetCurrentContext(void* context) {
  return entry(__func__, [&] {
    for (Context& known : contexts) {
      if (&known == context && known.created) return void(thread_context = &known);
    }
    throw Refusal{kNoContext, format("%p is not a context", context)};
  });
}

int aclrtSynchronizeStream(void* stream) {
  return entry(__func__, [&] {
    current_device();
    ++counters.host_waits;
    wait_for(known_stream(stream));
  });
}

Counters* fakeAscendCounters() { return &counters; }

size_t fakeAscendJournalSize() {
  std::lock_guard guard(lock());
  return journal_text.size();
}

const char* fakeAscendJournal(size_t start) {
  std::lock_guard guard(lock());
  thread_local std::string copy;
  copy = journal_text.substr(start);
  return copy.c_str();
}

}  // extern "C"
