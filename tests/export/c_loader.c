/* c_loader FOLDER INPUT OUTPUT DIM...
 *
 * Opens a SavedModel through TensorFlow's C API, without Python. It feeds the float32 values on
 * stdin to the tensor INPUT, and writes the bytes of the tensor OUTPUT to stdout. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow/c/c_api.h"

static void require(int holds, const char *message) {
  if (!holds) {
    fprintf(stderr, "%s\n", message);
    exit(1);
  }
}

static TF_Output tensor_named(TF_Graph *graph, char *name) {
  char *colon = strrchr(name, ':');
  *colon = '\0';
  TF_Output tensor = {TF_GraphOperationByName(graph, name), atoi(colon + 1)};
  require(tensor.oper != NULL, name);
  return tensor;
}

int main(int argc, char **argv) {
  const char *tag = "serve";
  TF_Status *status = TF_NewStatus();
  TF_Graph *graph = TF_NewGraph();
  TF_Session *session = TF_LoadSessionFromSavedModel(TF_NewSessionOptions(), NULL, argv[1], &tag,
                                                     1, graph, NULL, status);
  require(TF_GetCode(status) == TF_OK, TF_Message(status));

  int rank = argc - 4;
  int64_t shape[rank];
  size_t bytes = sizeof(float);
  for (int axis = 0; axis < rank; axis++) bytes *= shape[axis] = atoi(argv[4 + axis]);
  TF_Tensor *x = TF_AllocateTensor(TF_FLOAT, shape, rank, bytes), *y = NULL;
  require(fread(TF_TensorData(x), 1, bytes, stdin) == bytes, "The input is too short.");

  TF_Output input = tensor_named(graph, argv[2]), output = tensor_named(graph, argv[3]);
  TF_SessionRun(session, NULL, &input, &x, 1, &output, &y, 1, NULL, 0, NULL, status);
  require(TF_GetCode(status) == TF_OK, TF_Message(status));
  fwrite(TF_TensorData(y), 1, TF_TensorByteSize(y), stdout);
  return 0;
}
