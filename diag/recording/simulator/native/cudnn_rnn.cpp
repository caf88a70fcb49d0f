// cuDNN's recurrent layers. torch asks cuDNN where each weight lies in one flat buffer, so that layout has to be real.
#include <cudnn.h>

#include "simulator.h"

namespace {
struct TensorShape {
  std::vector<int> sizes;
};

// One layer and direction after another. In each: the gates' input matrices, their recurrent ones, any projection,
// and then the gates' biases.
struct Rnn {
  int gates, directions, input_size, hidden_size, output_size, layers;
  size_t element_bytes;

  bool projects() const { return output_size != hidden_size; }
  int matrices() const { return 2 * gates + projects(); }
  int rows(int matrix) const { return matrix < 2 * gates ? hidden_size : output_size; }

  int columns(int layer, int matrix) const {
    if (matrix >= gates) return matrix < 2 * gates ? output_size : hidden_size;
    return layer < directions ? input_size : output_size * directions;
  }

  size_t elements_before(int layer, int matrix) const {
    size_t elements = layer ? elements_before(layer - 1, matrices()) + size_t(2) * gates * hidden_size : 0;
    for (int earlier = 0; earlier < matrix; earlier++) elements += size_t(rows(earlier)) * columns(layer, earlier);
    return elements;
  }
};

TensorShape& shape_of(cudnnTensorDescriptor_t descriptor) { return *reinterpret_cast<TensorShape*>(descriptor); }
Rnn& rnn_of(cudnnRNNDescriptor_t descriptor) { return *reinterpret_cast<Rnn*>(descriptor); }
}  // namespace

extern "C" {
cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* descriptor) {
  *descriptor = reinterpret_cast<cudnnTensorDescriptor_t>(new TensorShape);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t descriptor) {
  delete &shape_of(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t descriptor, int, cudnnDataType_t*, int* rank,
                                         int* sizes, int*) {
  const auto& known = shape_of(descriptor).sizes;
  *rank = known.size();
  std::copy(known.begin(), known.end(), sizes);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t* descriptor) {
  *descriptor = reinterpret_cast<cudnnRNNDescriptor_t>(new Rnn);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t descriptor) {
  delete &rnn_of(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t descriptor, cudnnRNNAlgo_t, cudnnRNNMode_t cell,
                                       cudnnRNNBiasMode_t, cudnnDirectionMode_t direction, cudnnRNNInputMode_t,
                                       cudnnDataType_t type, cudnnDataType_t, cudnnMathType_t, int32_t input_size,
                                       int32_t hidden_size, int32_t output_size, int32_t layers,
                                       cudnnDropoutDescriptor_t, uint32_t) {
  int gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1;
  int directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1;
  size_t element_bytes = type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2;
  rnn_of(descriptor) = {gates, directions, input_size, hidden_size, output_size, layers, element_bytes};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t, cudnnRNNDescriptor_t descriptor, size_t* bytes) {
  const Rnn& rnn = rnn_of(descriptor);
  *bytes = rnn.elements_before(rnn.layers * rnn.directions, 0) * rnn.element_bytes;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t, cudnnRNNDescriptor_t descriptor, int32_t layer, size_t,
                                      const void* weights, int32_t matrix, cudnnTensorDescriptor_t matrix_shape,
                                      void** matrix_address, cudnnTensorDescriptor_t bias_shape, void** bias_address) {
  const Rnn& rnn = rnn_of(descriptor);
  auto address = [&](size_t elements) { return (char*)weights + elements * rnn.element_bytes; };
  if (matrix_shape) shape_of(matrix_shape).sizes = {1, rnn.rows(matrix), rnn.columns(layer, matrix)};
  if (matrix_address) *matrix_address = address(rnn.elements_before(layer, matrix));
  if (bias_shape) shape_of(bias_shape).sizes = {1, rnn.hidden_size, 1};
  if (bias_address) *bias_address = address(rnn.elements_before(layer, rnn.matrices()) + matrix * rnn.hidden_size);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t, cudnnRNNDescriptor_t, cudnnForwardMode_t,
                                        cudnnRNNDataDescriptor_t, size_t* workspace_bytes, size_t* reserve_bytes) {
  *workspace_bytes = 0;
  if (reserve_bytes) *reserve_bytes = 0;
  return CUDNN_STATUS_SUCCESS;
}
}
