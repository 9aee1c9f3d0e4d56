// Exports a kernel with its signature, as the compiler sees it through typedefs and macros.
#pragma once
#include "interface.h"

extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

namespace sim {

template <class T> constexpr Parameter parameter_of{false, 'V', sizeof(T)};
template <> constexpr Parameter parameter_of<void>{false, 'V', 1};
template <class T> constexpr Parameter parameter_of<const T> = parameter_of<T>;
template <class T>
constexpr Parameter parameter_of<T*>{true, parameter_of<T>.kind, parameter_of<T>.size};

#define SIM_KIND(T, kind) template <> constexpr Parameter parameter_of<T>{false, kind, sizeof(T)};
SIM_KIND(bool, 'b')
SIM_KIND(char, 'i')
SIM_KIND(signed char, 'i')
SIM_KIND(short, 'i')
SIM_KIND(int, 'i')
SIM_KIND(long, 'i')
SIM_KIND(long long, 'i')
SIM_KIND(unsigned char, 'u')
SIM_KIND(unsigned short, 'u')
SIM_KIND(unsigned, 'u')
SIM_KIND(unsigned long, 'u')
SIM_KIND(unsigned long long, 'u')
SIM_KIND(float, 'f')
SIM_KIND(double, 'f')

// Instantiated once for each signature, not for each kernel, which saves compile time.
template <class F> struct Signature;
template <class... P> struct Signature<void(P...)> {
  static constexpr size_t count = sizeof...(P);
  static constexpr Parameter parameters[count + 1] = {parameter_of<P>...};

  template <size_t... I> struct Indexed {
    __attribute__((no_sanitize("thread"))) static void invoke(Function f, const void* const* v) {
      ((void (*)(P...))f)(*(const P*)v[I]...);
    }
  };
  static constexpr auto invoke = Indexed<__integer_pack(count)...>::invoke;
};
template <class... P> Signature<void(P...)> signature_of(void (*)(P...));

}  // namespace sim

#define SIM_EXPORT_KERNEL(name, ...)                                                   \
  using sim_signature_##name = decltype(sim::signature_of(__VA_ARGS__));               \
  SIM_PUBLIC sim::KernelInfo sim_kernel_##name;                                        \
  sim::KernelInfo sim_kernel_##name = {sim_signature_##name::count,                    \
                                       sim_signature_##name::parameters,               \
                                       (sim::Function)(__VA_ARGS__),                   \
                                       sim_signature_##name::invoke, __ehdr_start, _end};
