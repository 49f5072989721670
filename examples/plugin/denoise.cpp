// Runs the denoiser in ONNX Runtime, with fewmul as its execution provider.
//
//     denoise libfewmul_ort.so denoiser.onnx

#include <onnxruntime_cxx_api.h>

#include <cmath>
#include <filesystem>
#include <iostream>
#include <random>
#include <string_view>
#include <vector>

constexpr float GREY = 0.5f;

// The root mean square of the pixels' distance from grey.
static double noise(const float* pixels, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; ++i) sum += std::pow(pixels[i] - GREY, 2);
    return std::sqrt(sum / count);
}

int main(int argc, char** argv) try {
    if (argc != 3) {
        std::cerr << "usage: denoise LIBRARY MODEL\n";
        return 2;
    }
    const auto library = std::filesystem::absolute(argv[1]), model = std::filesystem::path(argv[2]);
    Ort::Env env;
    Ort::SessionOptions options;

    env.RegisterExecutionProviderLibrary("fewmul", library.native());
    std::vector<Ort::ConstEpDevice> devices;
    for (const auto& device : env.GetEpDevices()) {
        if (std::string_view(device.EpName()) == "FewmulExecutionProvider") devices.push_back(device);
    }
    options.AppendExecutionProvider_V2(env, devices, Ort::KeyValuePairs());

    // Optional: refuse the model unless fewmul runs all of it.
    options.AddConfigEntry("session.disable_cpu_ep_fallback", "1");
    Ort::Session session(env, model.c_str(), options);

    const std::vector<int64_t> shape{1, 3, 48, 64};
    std::vector<float> pixels(3 * 48 * 64);
    std::mt19937 random;
    std::normal_distribution<float> noisy_grey(GREY, 0.1f);
    for (float& pixel : pixels) pixel = noisy_grey(random);

    const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    const auto image = Ort::Value::CreateTensor(memory, pixels.data(), pixels.size(), shape.data(), shape.size());
    const char *input = "image", *output = "clean";
    const auto clean = session.Run(Ort::RunOptions(), &input, &image, 1, &output, 1);

    std::cout << "noise before: " << noise(pixels.data(), pixels.size()) << '\n'
              << "noise after: " << noise(clean[0].GetTensorData<float>(), pixels.size()) << '\n';
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
