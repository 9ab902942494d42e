// The current device, per thread, where torch's C++ looks it up. A CPU build has no such place for CUDA.
#include <c10/core/impl/FakeGuardImpl.h>

using Guard = c10::impl::FakeGuardImpl<c10::DeviceType::CUDA>;
static c10::impl::DeviceGuardImplRegistrar registrar(c10::DeviceType::CUDA, new Guard());

extern "C" int current_device() { return Guard::getDeviceIndex(); }
extern "C" void set_device(int index) { Guard::setDeviceIndex(index); }
