#include "circle.h"

int main() { fit_and_test<Circle>(); }
