// An IPluginV3 whose output has its input's two axes swapped. It is built but never executed.
// Only the order of the virtual functions matters to TensorRT, so no header is needed.
#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

namespace {

struct InterfaceInfo { const char* kind; int32_t major, minor; };
struct Fields { int32_t count; const void* fields; };
struct SymbolicShape { int32_t rank; const void* dims[8]; };
struct Shape { int32_t rank; int64_t dims[8]; };
struct Tensor { Shape shape; int32_t type, format; float scale; Shape min, max, opt; };

const Fields noFields{0, nullptr};

struct Interface {
    explicit Interface(const char* kind) : kind(kind) {}
    virtual int32_t language() const { return 0; }
    virtual InterfaceInfo info() const { return {kind, 1, 0}; }
    virtual ~Interface() = default;
    const char* kind;
};

struct Core : Interface {
    Core() : Interface("PLUGIN_V3ONE_CORE") {}
    virtual const char* name() const { return "SwapAxes"; }
    virtual const char* version() const { return "1"; }
    virtual const char* space() const { return ""; }
};

struct Build : Interface {
    Build() : Interface("PLUGIN_V3ONE_BUILD") {}
    virtual int32_t configure(const Tensor*, int32_t, const Tensor*, int32_t) { return 0; }
    virtual int32_t outputTypes(int32_t* outputs, int32_t, const int32_t* inputs, int32_t) const {
        outputs[0] = inputs[0];
        return 0;
    }
    virtual int32_t outputShapes(const SymbolicShape* inputs, int32_t, const SymbolicShape*, int32_t,
                                 SymbolicShape* outputs, int32_t, void*) {
        if (inputs[0].rank != 2) return 1;
        outputs[0] = {2, {inputs[0].dims[1], inputs[0].dims[0]}};
        return 0;
    }
    virtual bool supports(int32_t position, const Tensor* tensors, int32_t, int32_t) {
        return tensors[position].format == 0 && tensors[position].type == tensors[0].type;
    }
    virtual int32_t outputCount() const { return 1; }
    virtual size_t workspace(const Tensor*, int32_t, const Tensor*, int32_t) const { return 0; }
    virtual int32_t tactics(int32_t*, int32_t) { return 0; }
    virtual int32_t tacticCount() { return 0; }
    virtual const char* timingCacheId() { return nullptr; }
    virtual int32_t combinationLimit() { return 100; }
    virtual const char* metadata() { return nullptr; }
};

struct Runtime : Interface {
    Runtime() : Interface("PLUGIN_V3ONE_RUNTIME") {}
    virtual int32_t setTactic(int32_t) { return 0; }
    virtual int32_t onShapeChange() { return 0; }
    virtual int32_t enqueue() { return 1; }
    virtual void* attach(void*);
    virtual const Fields* fieldsToSerialize() { return &noFields; }
};

struct Plugin : Interface {
    Plugin() : Interface("PLUGIN") {}
    virtual Interface* capability(int32_t which) {
        Interface* all[] = {&core, &build, &runtime};
        return all[which];
    }
    virtual Plugin* clone() { return new Plugin; }
    Core core;
    Build build;
    Runtime runtime;
};

void* Runtime::attach(void*) { return new Plugin; }

struct Creator : Interface {
    Creator() : Interface("PLUGIN CREATOR_V3ONE") {}
    virtual Plugin* create(const char*, const Fields*, int32_t) { return new Plugin; }
    virtual const Fields* fields() { return &noFields; }
    virtual const char* name() const { return "SwapAxes"; }
    virtual const char* version() const { return "1"; }
    virtual const char* space() const { return ""; }
};

}  // namespace

extern "C" void setLoggerFinder(void*) {}

extern "C" Creator* const* getCreators(int32_t& count) {
    static Creator* const creators[] = {new Creator};
    count = 1;
    return creators;
}

#ifdef REGISTERS_ITSELF
// The registry's own table differs by release, so it is reached through the bindings that are already loaded.
extern "C" int PyGILState_Ensure();
extern "C" void PyGILState_Release(int);
extern "C" void* PyImport_ImportModule(const char*);
extern "C" void* PyObject_CallMethod(void*, const char*, const char*, ...);

__attribute__((constructor)) static void registerOnLoad() {
    Dl_info self;
    dladdr(&noFields, &self);
    int state = PyGILState_Ensure();
    void* registry = PyObject_CallMethod(PyImport_ImportModule("tensorrt_rtx"), "get_plugin_registry", nullptr);
    PyObject_CallMethod(registry, "load_library", "s", self.dli_fname);
    PyGILState_Release(state);
}
#endif
